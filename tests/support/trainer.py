"""A small sharded, evicting trainer, for the child processes of test_processes.py."""

import hashlib
import itertools
import sys
import threading

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jzch
from support import children

BATCH = 48
LONGEST_BAG = 6
TABLES = {"users": 100, "items": 150}


class Model(nnx.Module):
    def __init__(self, placement, sharding):
        self.tables = jzch.nnx.EmbedCollection(
            {name: jzch.TableConfig(n, 4, placement=placement) for name, n in TABLES.items()},
            {"user": "users", "item": "items", "history": jzch.Feature("items", "mean")},
            sharding=sharding,
            rngs=nnx.Rngs(0),
        )
        self.scale = nnx.Param(jax.numpy.linspace(0.5, 1.5, 4))


def loss(model, inputs, target):
    found = model.tables(inputs)
    vectors = found["user"] + found["item"] - 2 * found["history"]
    return ((vectors * model.scale[...] - target) ** 2).mean()


class Trainer:
    """A sharded model and its optimizer. Use it under `jax.set_mesh(mesh())`."""

    def __init__(self, placement):
        self.rows = NamedSharding(jax.sharding.get_mesh(), P("x"))
        self.model = Model(placement, self.rows)
        tx = jzch.optim.partition(
            jzch.optim.adagradw(0.05, 0.1, eps=1e-3), optax.sgd(0.1, momentum=0.9)
        )
        self.optimizer = nnx.Optimizer(self.model, tx, wrt=nnx.Param)

    @property
    def state(self):
        return nnx.state((self.model, self.optimizer))

    def load(self, state):
        nnx.update((self.model, self.optimizer), state)

    def step(self, step):
        """Each process makes only its own part of the batch."""
        mine = np.arange(BATCH).reshape(jax.process_count(), -1)[jax.process_index()]
        users, items, histories, target = zip(*(example(step, row) for row in mine), strict=True)
        inputs = {
            "user": jzch.ids(users),
            "item": jzch.ids(items),
            "history": jzch.bags(histories, pad_to=LONGEST_BAG * len(mine)),
        }
        batch = jax.tree.map(
            lambda part: jax.make_array_from_process_local_data(self.rows, part),
            (inputs, np.array(target, np.float32)),
        )
        return float(_step(self.model, self.optimizer, *batch))

    def digest(self):
        arrays = [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(self.state)]
        return hashlib.sha256(b"".join(arrays)).hexdigest()

    def contents(self):
        tables = {name: self.model.tables.table(name) for name in TABLES}
        return {
            "items": {name: jzch.items(table) for name, table in tables.items()},
            "stats": {name: jzch.stats(table) for name, table in tables.items()},
            "scale": np.asarray(self.model.scale[...]),
            "count": int(jzch.optim.count(nnx.as_pure(self.optimizer.opt_state))),
        }


@nnx.jit(donate_argnums=(0, 1))
def _step(model, optimizer, inputs, target):
    value, grads = jzch.nnx.value_and_grad(loss)(model, inputs, target)
    optimizer.update(model, grads)
    return value


def example(step, row):
    """Some ids return often and the rest overflow the tables. All need more than 32 bits."""
    rng = np.random.default_rng([step, row])
    count = 2 + rng.integers(LONGEST_BAG + 1)
    numbers = rng.integers(np.where(rng.random(count) < 0.3, 30, 3000))
    user, item, *history = ((numbers << 33) + 5).tolist()
    return user, item, history, rng.normal(size=4)


def mesh():
    return Mesh(np.array(jax.devices()), ("x",))


def manager(folder):
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    assert options.enable_async_checkpointing
    return ocp.CheckpointManager(folder, options=options)


def stage(pipe, address, processes, index, placement, steps, source, target, stock):
    """Restores `source`, trains, and saves `target`. Returns each step's loss and contents."""
    if processes > 1:
        children.join(address, processes, index)
    with jax.set_mesh(mesh()):
        trainer = Trainer(placement)
        if source:
            trainer.load(jzch.checkpoint.restore(source, trainer.state))
        results = {step: {"loss": trainer.step(step), **trainer.contents()} for step in steps}
        if target and stock:
            with manager(target.parent) as checkpoints:
                checkpoints.save(int(target.name), args=ocp.args.StandardSave(trainer.state))
        elif target:
            jzch.checkpoint.save(target, trainer.state)
        holders = {shard.device.process_index for shard in _weights(trainer).global_shards}
    assert len(holders) == processes
    if processes > 1:
        jax.distributed.shutdown()
    return results


def _weights(trainer):
    return trainer.model.tables.table("items").weights


def uninterrupted(pipe, steps):
    """Returns the state's digest after 0, 1, 2... steps, and the last contents. It never saves."""
    with jax.set_mesh(mesh()):
        trainer = Trainer("row_wise")
        digests = [trainer.digest()]
        for step in range(1, steps + 1):
            trainer.step(step)
            digests.append(trainer.digest())
        return digests, trainer.contents()


def until_killed(pipe, folder, stock):
    """Resumes and trains for ever. Each thread waits for an answer when it reports progress."""
    lock = threading.Lock()

    def report(*event):
        with lock:
            pipe.send(event)
            pipe.recv()

    def report_files(event, args):
        writes = event == "open" and isinstance(args[1], str) and "w" in args[1]
        changes = writes or event in ("os.mkdir", "os.rename", "shutil.rmtree")
        if changes and str(args[0]).startswith(str(folder)):
            report("file", event, str(args[0]))

    with jax.set_mesh(mesh()), manager(folder) as checkpoints:
        trainer = Trainer("row_wise")
        done = checkpoints.latest_step() or 0
        if done and stock:
            trainer.load(checkpoints.restore(done, args=ocp.args.StandardRestore(trainer.state)))
        elif done:
            trainer.load(jzch.checkpoint.restore(folder / str(done), trainer.state))
        report("restored", done, trainer.digest())
        sys.addaudithook(report_files)
        for step in itertools.count(done + 1):
            trainer.step(step)
            report("step", step, trainer.digest())
            if step % 2 == 0:
                checkpoints.save(step, args=ocp.args.StandardSave(trainer.state))
            if step % 6 == 0:  # Steps are so quick that a save would otherwise always be running.
                checkpoints.wait_until_finished()
                report("idle", step, trainer.digest())
