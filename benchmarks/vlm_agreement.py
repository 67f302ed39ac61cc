"""How many of SmolVLM's greedy captions equal those of transformers.

.venv-torch/bin/python benchmarks/vlm_agreement.py PHOTO ...
"""

import argparse

import transformers
from PIL import Image
from workload import SMOLVLM

from osic_jax import Captioner
from osic_jax.runs.vision_language import ONE_SENTENCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", nargs="+")
    photos = parser.parse_args().photos
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype="float32")
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": ONE_SENTENCE}]}]
    prompt = processor.apply_chat_template(question, add_generation_prompt=True)
    equal = 0
    for photo, ours in zip(photos, Captioner.load(SMOLVLM)(photos), strict=True):
        picture = Image.open(photo).convert("RGB")
        inputs = processor(text=prompt, images=[picture], return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=100)[0, inputs.input_ids.shape[1] :]
        theirs = processor.decode(tokens, skip_special_tokens=True).strip()
        equal += ours == theirs
        if ours != theirs:
            print(f"{photo}\n  ours:   {ours}\n  theirs: {theirs}", flush=True)
    print(f"{equal} of {len(photos)} captions are equal.")


if __name__ == "__main__":
    main()
