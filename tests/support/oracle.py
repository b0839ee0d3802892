"""A table as a Python dict, with the optimizers' rules in float64 NumPy. It does not use jzch."""

import collections
import fractions

import numpy as np


def sgd(w, state, g, t, learning_rate):
    return w - learning_rate * g, ()


def adagrad(w, state, g, t, learning_rate, eps=1e-8):
    (s,) = state or (0.0,)
    s = s + g**2
    return w - learning_rate * g / (np.sqrt(s) + eps), (s,)


def rowwise_adagrad(
    w, state, g, t, learning_rate, eps=1e-8, weight_decay=0.0, decay="decoupled", max_norm=None
):
    (s,) = state or (0.0,)
    s = s + np.mean((g + weight_decay * w if decay == "l2" else g) ** 2)
    rate = learning_rate / (np.sqrt(s) + eps)
    w = (1 - (rate if decay == "l2" else learning_rate) * weight_decay) * w - rate * g
    if max_norm is not None and np.linalg.norm(w) > max_norm:
        w = w * max_norm / np.linalg.norm(w)
    return w, (s,)


def adagradw(
    w, state, g, t, learning_rate, weight_decay, eps=1e-8, scale="sqrt", max_rate=1, warmup_steps=0
):
    s, touches, last = state or (0.0, 0, 0)
    s, touches = s + np.mean(g**2), touches + 1
    if t <= warmup_steps:
        return w - learning_rate * g / (np.sqrt(s) + eps), (s, touches, t)
    rate = {
        "sqrt": learning_rate * np.sqrt(touches),
        "linear": min(learning_rate * touches, max_rate),
        "none": learning_rate,
    }[scale]
    keep = 1 - learning_rate * weight_decay
    gap = min(t - last if last else 1, t - warmup_steps)
    return keep ** (gap - 1) * (keep * w - rate * g / (np.sqrt(s) + eps)), (s, touches, t)


def adam(w, state, g, t, learning_rate, b1=0.9, b2=0.999, eps=1e-8, weight_decay=0, square=None):
    m, v = state or (0.0, 0.0)
    m = b1 * m + (1 - b1) * g
    v = b2 * v + (1 - b2) * (g**2 if square is None else square)
    direction = m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps) + weight_decay * w
    return w - learning_rate * direction, (m, v)


def rowwise_adam(w, state, g, t, **hyper):
    return adam(w, state, g, t, square=np.mean(g**2), **hyper)


def ftrl(w, state, g, t, learning_rate, l1=0.0, l2=0.0, beta=0.0):
    """FTRL with an explicit z. At the start and after an insert, z is set so that it gives w."""

    def curvature(n):
        return (beta + np.sqrt(n)) / learning_rate + 2 * l2

    n, z, last = state or (0.0, 0.0, 0.0)
    z = np.where(w == last, z, -w * curvature(n) - np.sign(w) * l1)
    z = z + g - (np.sqrt(n + g**2) - np.sqrt(n)) * w / learning_rate
    n = n + g**2
    w = np.where(np.abs(z) <= l1, 0.0, -(z - np.sign(z) * l1) / curvature(n))
    return w, (n, z, w)


RULES = {f.__name__: f for f in (sgd, adagrad, rowwise_adagrad, adagradw, adam, rowwise_adam, ftrl)}


def entries(bags, combiner="sum", weights=None):
    """Yields (bag number, id, coefficient) for each id that is not None in a list of lists."""
    for number, bag in enumerate(bags):
        present = sum(key is not None for key in bag)
        divisor = {"sum": 1, "mean": present, "sqrtn": np.sqrt(present)}[combiner]
        for place, key in enumerate(bag):
            if key is not None:
                yield number, key, (1 if weights is None else weights[number][place]) / divisor


def adaptive_order(history, now):
    """Lists the ids of `{id: (time of last use, count)}` in the order that `adaptive` evicts them.

    Ids that tie keep the order of `history`.
    """

    def rank(key):
        stamp, count = history[key]
        count = min(max(count, 1), 16)
        return -fractions.Fraction(max(now - stamp, 0), count), count

    return sorted(history, key=rank)


class DictTable:
    """An unbounded table. `initial` maps every id in use to the vector that it starts from."""

    def __init__(self, initial, rule="sgd", **hyper):
        self.initial = {key: np.asarray(vector, np.float64) for key, vector in initial.items()}
        self.rule, self.hyper = rule, hyper
        self.vectors, self.states, self.count = {}, {}, 0

    def read(self, key):
        return self.vectors[key] if key in self.vectors else self.initial[key]

    def pool(self, bags, combiner="sum", weights=None):
        pooled = np.zeros((len(bags), len(next(iter(self.initial.values())))))
        for number, key, coefficient in entries(bags, combiner, weights):
            pooled[number] += coefficient * self.read(key)
        return pooled

    def update(self, bags, cotangent, combiner="sum", weights=None):
        gradients = collections.defaultdict(float)
        for number, key, coefficient in entries(bags, combiner, weights):
            gradients[key] += coefficient * np.asarray(cotangent[number], np.float64)
        hyper = dict(self.hyper)
        if callable(hyper["learning_rate"]):
            hyper["learning_rate"] = float(hyper["learning_rate"](self.count))
        self.count += 1
        for key, gradient in gradients.items():
            self.vectors[key], self.states[key] = RULES[self.rule](
                self.read(key), self.states.get(key), gradient, self.count, **hyper
            )

    def insert(self, keys, vectors):
        for key, vector in zip(keys, vectors, strict=True):
            if key is not None:
                self.vectors[key] = np.asarray(vector, np.float64)

    def remove(self, keys):
        for key in keys:
            self.vectors.pop(key, None)
            self.states.pop(key, None)
