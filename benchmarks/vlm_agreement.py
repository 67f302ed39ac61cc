"""How many of SmolVLM's greedy captions equal those of transformers.

.venv-torch/bin/python benchmarks/vlm_agreement.py [--model NAME] [--tiles N] PHOTO ...
"""

import argparse

import transformers
from PIL import Image
from workload import SMOLVLM

from osic_jax import Captioner
from osic_jax.runs.vision_language import DEFAULT_PROMPT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", nargs="+")
    parser.add_argument("--model", default=SMOLVLM)
    parser.add_argument("--tiles", type=int, default=1)
    args = parser.parse_args()
    photos = args.photos
    processor = transformers.AutoProcessor.from_pretrained(args.model)
    tiling = {"size": {"longest_edge": 512 * args.tiles}} if args.tiles > 1 else {"do_image_splitting": False}
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(args.model, backend="pil", **tiling)
    model = transformers.AutoModelForImageTextToText.from_pretrained(args.model, dtype="float32")
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": DEFAULT_PROMPT}]}]
    prompt = processor.apply_chat_template(question, add_generation_prompt=True)
    equal = 0
    for photo, ours in zip(photos, Captioner.load(args.model, tiles=args.tiles)(photos), strict=True):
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
