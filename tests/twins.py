"""Slow, literal versions of what the package does fast, written from the formulas."""

import numpy as np
from scipy.special import logsumexp, softmax

import eigengossip as eg


def blobs(count=120, features=70, classes=3, seed=0, kind="dense"):
    """Return labelled arrays whose features span more than one tile."""
    generator = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    x = (
        generator.normal(size=(count, features))
        + generator.normal(size=(classes, features))[labels]
    )
    x /= np.sqrt(features)
    if kind != "dense":
        x *= generator.random(x.shape) < 0.3
    if kind == "pixels":
        x = np.clip(600 * np.abs(x), 0, 255).astype(np.uint8)
        x[0, 0] = 255
    return eg.load_data((x, labels))


def design(examples, classes):
    """Return the features with a 1 appended, and the targets, one-hot for classes."""
    a = np.column_stack([examples.features(float), np.ones(len(examples))])
    return a, np.eye(len(classes))[examples.targets] if classes else examples.targets


def training_design(problem):
    return design(problem.dataset.train, problem.dataset.classes)


def loss(problem, x, a, y):
    outputs = a @ x.reshape(y.shape[1], -1).T
    if problem.model == "logistic":
        each = logsumexp(outputs, axis=1) - (outputs * y).sum(axis=1)
    else:
        each = ((outputs - y) ** 2).sum(axis=1) / 2
    return each.mean() + problem.l2 / 2 * (x**2).sum()


def gradient(problem, x, a, y):
    outputs = a @ x.reshape(y.shape[1], -1).T
    predictions = softmax(outputs, axis=1) if problem.model == "logistic" else outputs
    return ((predictions - y).T @ a).ravel() / len(a) + problem.l2 * x


def dsgd(problem, gossip, minibatches, step_size):
    """Run the paper's Eq. 2 node by node, on examples of shape (rounds, nodes, batch)."""
    a, y = training_design(problem)
    x = np.zeros((gossip.n, a.shape[1] * y.shape[1]))
    for t, batches in enumerate(minibatches):
        g = [gradient(problem, x[i], a[batch], y[batch]) for i, batch in enumerate(batches)]
        x = gossip.matrix(t).toarray() @ (x - step_size * np.array(g))
    return x


def quadratic_moments(problem, pulls, matrices, step_size, rounds):
    """Return rows of E f(mean), E ||grad f(mean)||^2, node loss and consensus error, by round.

    `matrices(t)` lists the equally likely matrices of round t.
    """
    (n, d), h = pulls.shape, problem.curvatures()
    means = np.repeat(-problem.minimiser()[:, None], n, axis=1)
    squares = np.einsum("ki,kj->kij", means, means)
    rows = []
    for t in range(rounds + 1):
        centre, nodes = squares.mean(axis=(1, 2)), np.einsum("kii->k", squares) / n
        rows.append([h @ centre / 2, h**2 @ centre, h @ nodes / 2, (nodes - centre).sum()])
        options, push = np.array(matrices(t)), -step_size * pulls.T
        kept = (1 - step_size * h)[:, None]
        cross = np.einsum("ki,kj->kij", kept * means, push)
        squares = kept[..., None] ** 2 * squares + cross + cross.mT
        squares += np.einsum("ki,kj->kij", push, push)
        squares += step_size**2 * problem.noise**2 / d * np.eye(n)
        squares = (options[:, None] @ squares @ options.mT[:, None]).mean(axis=0)
        means = (kept * means + push) @ options.mean(axis=0).T
    return np.array(rows)
