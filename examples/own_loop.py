"""A training loop of your own, with sharpness-aware steps: `own_loop.py DATA OUT [RECIPE]`."""

import sys

import jax
import optax

import jaxcovid

source, out, *name = sys.argv[1:]
recipe = jaxcovid.load_recipe(*name)
data = jaxcovid.data.load_splits(source, recipe)
model = jaxcovid.models.build_model(recipe, data.task)
optimiser = optax.adam(recipe.train.learning_rate)


def train(member):
    @jax.jit
    def step(variables, state, inputs, batch, key):
        def loss(params):
            now, context = variables | {"params": params}, batch.context(key)
            output, changed = member.network.apply(now, inputs, context, mutable="batch_stats")
            return batch.mean(data.task.losses(output.logits, batch.targets)), changed

        params = variables["params"]
        uphill, changed = jax.grad(loss, has_aux=True)(params)
        nearby = optax.tree.add_scale(params, 0.05 / optax.tree.norm(uphill), uphill)
        updates, state = optimiser.update(jax.grad(loss, has_aux=True)(nearby)[0], state)
        return variables | changed | {"params": optax.apply_updates(params, updates)}, state

    variables, key = member.initialise(), jax.random.key(recipe.seed)
    state = optimiser.init(variables["params"])
    for epoch in range(recipe.train.epochs):
        for inputs, batch in member.batches(epoch):
            key, own = jax.random.split(key)
            variables, state = step(variables, state, inputs, batch, own)
    called = member.probabilities(variables, "validation").argmax(1)
    print(f"{member.name}: {(called == data.labels('validation')).mean():.1%} on validation")
    return variables


trained = {n: train(jaxcovid.training.MemberTrainer(model, n, data)) for n in recipe.members}
jaxcovid.save(jaxcovid.finish(model, data, trained), out)  # calibrated and fused, for `predict`
