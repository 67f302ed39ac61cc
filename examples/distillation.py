"""An objective: a student learns the references and a frozen teacher's next-token distribution (Hinton et al., 2015).

    osic --config cpu_xe --config.data.path=FOLDER --config.train.objective=examples.distillation:Distillation \\
      --config.train.objective_options.teacher=MODEL

The teacher may have any backbone and size. It must have the student's tokenizer.
"""

import jax

from osic_jax import CrossEntropy, OsicError


class Distillation(CrossEntropy):
    metrics = ("loss", "kl")
    model_options = ("teacher",)  # So the run loads that MODEL, caches its features and gives it to each step.

    def __init__(self, task, teacher, weight=0.5, temperature=2.0):
        """`weight` is the teacher's share of the loss."""
        super().__init__(task)
        ours, theirs = task.recipe.tokenizer, task.frozen_models["teacher"].tokenizer
        if not (ours.extends(theirs) and theirs.extends(ours)):
            raise OsicError(
                f"The teacher {teacher} has another tokenizer than the student ({len(theirs):,} tokens and "
                f"{len(ours):,}). Give the student the teacher's data and data.* keys, or start it from a model that "
                "has those tokens with --config.train.init_from=MODEL."
            )
        self.weight = weight
        self.temperature = temperature

    def loss(self, model, encoded, batch, rollout):
        outputs = self.predict(model, encoded, batch)
        teacher, inputs = batch.frozen_models["teacher"]
        taught = teacher.logits(teacher.read(inputs), outputs.inputs, outputs.positions, unpacked=self.unpacked)

        target = jax.nn.log_softmax(taught / self.temperature)
        student = jax.nn.log_softmax(outputs.logits / self.temperature)
        divergences = (jax.numpy.exp(target) * (target - student)).sum(-1)
        kl = (outputs.weights * divergences).sum() / batch.mean_tokens

        # The square keeps the gradient's size the same at any temperature.
        loss = (1 - self.weight) * self.reference_loss(outputs, batch) + self.weight * self.temperature**2 * kl
        loss, metrics = self.with_extra_loss(loss, outputs)
        return loss, metrics | {"kl": kl}
