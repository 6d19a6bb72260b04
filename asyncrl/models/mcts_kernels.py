"""Numba kernels for a batch of N search trees, which are stored in structured arrays.

`trees` is [N], `nodes` is [N, simulations + 1] and `edges` is [N, simulations + 1, actions].
`noise` and `candidates` are the roots' [N, actions] Gumbel noise and mask of selectable actions.
Private kernels take one tree, one node and that node's [actions] edges, and write to `scores`.

Node 0 is the root, and simulation i adds node i. Gumbel search follows Danihelka et al. (2022), and
pUCT Schrittwieser et al. (2020). Both normalize Q-values by their range within the tree.
"""

import math
from typing import Any

import numpy as np

from asyncrl.utils.numba_cache import njit_cached

# `parent` and `action` lead to the node. `raw_value` is the model's value, before any search.
NODE = np.dtype(
    [("parent", "i4"), ("action", "i4"), ("reward", "f8"), ("raw_value", "f8"), ("visits", "i8")]
)
# `q` is the mean return of the simulations through the edge. `child` is 0 until it is expanded.
EDGE = np.dtype([("child", "i4"), ("visits", "i4"), ("logit", "f8"), ("prior", "f8"), ("q", "f8")])
# Each of sequential halving's `phases` visits all candidates up to `visit_target`, then drops half.
TREE = np.dtype([("min_q", "f8"), ("max_q", "f8"), ("phases", "i8"), ("visit_target", "i8")])

MAX_CANDIDATES = 16
C_VISIT, C_SCALE = 50, 0.1  # the weight of Q-values in Gumbel search's improved logits
FORCED_VISIT_SCALE, FORCED_VISIT_THRESHOLD = 4, 16
C_PUCT = 1.25
MIN_Q_RANGE = 0.2  # otherwise normalization amplifies the noise of a model that saw little reward

_jit = njit_cached(error_model="numpy")
# Kernels that allocate no arrays can skip the reference counting of each row view.
_jit_no_alloc = njit_cached(error_model="numpy", forceinline=True, _nrt=False)


def allocate_trees(tree_count: int, node_count: int, action_count: int) -> tuple[Any, Any, Any]:
    """Return zeroed `trees`, `nodes` and `edges`."""
    nodes = np.zeros((tree_count, node_count), NODE)
    return np.zeros(tree_count, TREE), nodes, np.zeros((*nodes.shape, action_count), EDGE)


@_jit_no_alloc
def initialize_roots(trees: Any, nodes: Any, edges: Any, values: Any, logits: Any) -> None:
    """Store the roots' [N] `values` and [N, actions] `logits`."""
    for i in range(len(trees)):
        trees[i].min_q = trees[i].max_q = nodes[i, 0].raw_value = values[i]
        _set_priors(edges[i, 0], logits[i])


@_jit
def select_leaves(
    trees: Any, nodes: Any, edges: Any, noise: Any, candidates: Any, leaf: int, use_gumbel: bool
) -> tuple[Any, Any]:
    """Descend each tree to an unexpanded edge, and attach the node with index `leaf` to it.

    Returns:
        The [N] parents, as `node_index * N + tree_index`, and the [N] actions taken from them.
    """
    parents, actions = np.empty(len(trees), np.int64), np.empty(len(trees), np.int64)
    scores, budget = np.empty(edges.shape[2]), nodes.shape[1] - 1
    for i in range(len(trees)):
        tree, index = trees[i], 0
        while True:
            node, node_edges = nodes[i, index], edges[i, index]
            if not use_gumbel:
                _compute_puct_scores(tree, node, node_edges, scores)
                action = _masked_argmax(scores, candidates[i]) if index == 0 else _argmax(scores)
            elif index == 0:
                _compute_root_scores(tree, node, node_edges, noise[i], scores)
                action = _select_candidate(tree, node_edges, scores, candidates[i], budget)
            elif not node.visits:  # equivalent to the next branch, without its exponentials
                for a in range(len(node_edges)):
                    scores[a] = node_edges[a].logit
                action = _argmax(scores)
            else:
                _compute_interior_scores(tree, node, node_edges, scores)
                action = _argmax(scores)
            if not node_edges[action].child:
                break
            index = node_edges[action].child
        edges[i, index, action].child = leaf
        nodes[i, leaf].parent, parents[i] = index, index * len(trees) + i
        actions[i] = nodes[i, leaf].action = action
    return parents, actions


@_jit_no_alloc
def back_up(trees: Any, nodes: Any, edges: Any, leaf: int, outputs: Any, gamma: float) -> None:
    """Store the model's `outputs` in node `leaf`, and add its return to the edges above it."""
    rewards, values, logits = outputs
    for i in range(len(trees)):
        tree, index, discounted_return = trees[i], leaf, np.float64(values[i])
        nodes[i, leaf].reward, nodes[i, leaf].raw_value = rewards[i], values[i]
        _set_priors(edges[i, leaf], logits[i])
        while index:
            node = nodes[i, index]
            index, discounted_return = node.parent, node.reward + gamma * discounted_return
            edge = edges[i, index, node.action]
            nodes[i, index].visits += 1
            edge.visits += 1
            edge.q += (discounted_return - edge.q) / edge.visits
            tree.min_q, tree.max_q = min(tree.min_q, edge.q), max(tree.max_q, edge.q)


@_jit
def extract_results(
    trees: Any, nodes: Any, edges: Any, noise: Any, candidates: Any, use_gumbel: bool
) -> tuple[Any, Any, Any]:
    """Return the roots' [N] actions, [N, actions] improved policies and their [N] values."""
    actions, values = np.empty(len(trees), np.int64), np.zeros(len(trees), np.float32)
    policies, scores = np.empty(noise.shape, np.float32), np.empty(noise.shape[1])
    for i in range(len(trees)):
        tree, root, root_edges = trees[i], nodes[i, 0], edges[i, 0]
        if use_gumbel:
            _compute_root_scores(tree, root, root_edges, noise[i], scores)
            actions[i] = _masked_argmax(scores, candidates[i])
            _compute_improved_logits(tree, root, root_edges, scores)
            _softmax(scores)
        else:
            for a in range(len(root_edges)):
                scores[a] = root_edges[a].visits / root.visits
            actions[i] = _argmax(np.log(scores) + noise[i])
        mixed_value = _compute_mixed_value(root, root_edges)
        for a in range(len(root_edges)):
            policies[i, a] = scores[a]
            values[i] += scores[a] * (root_edges[a].q if root_edges[a].visits else mixed_value)
    return actions, policies, values


@_jit_no_alloc
def _select_candidate(tree: Any, edges: Any, scores: Any, candidates: Any, budget: int) -> int:
    """Return the best of the least visited candidates, by sequential halving of `budget` visits."""
    candidate_count, min_visits = 0, budget
    for a in range(len(edges)):
        if candidates[a]:
            candidate_count, min_visits = candidate_count + 1, min(min_visits, edges[a].visits)
    if min_visits == tree.visit_target:
        if tree.visit_target:
            keep_count = min(candidate_count, max(2, candidate_count // 2))
        else:
            keep_count = min(candidate_count, MAX_CANDIDATES, budget)
            tree.phases = max(1, math.ceil(math.log2(keep_count)))
        for _ in range(candidate_count - keep_count):
            candidates[_masked_argmin(scores, candidates)] = False
        tree.visit_target += max(1, budget // (tree.phases * keep_count))
    best = -1
    for a in range(len(edges)):
        is_eligible = candidates[a] and edges[a].visits == min_visits
        if is_eligible and (best < 0 or scores[a] > scores[best]):
            best = a
    return best


@_jit_no_alloc
def _compute_root_scores(tree: Any, node: Any, edges: Any, noise: Any, scores: Any) -> None:
    _compute_improved_logits(tree, node, edges, scores)
    for a in range(len(edges)):
        scores[a] += noise[a]


@_jit_no_alloc
def _compute_interior_scores(tree: Any, node: Any, edges: Any, scores: Any) -> None:
    """Score each action by its improved probability minus its fraction of the visits.

    By that alone, one low return could exclude an action indefinitely. So once a node has more than
    `FORCED_VISIT_THRESHOLD` visits, actions with too few visits for their prior take precedence.
    """
    _compute_improved_logits(tree, node, edges, scores)
    _softmax(scores)
    min_visits = FORCED_VISIT_SCALE * (math.sqrt(node.visits) - math.sqrt(FORCED_VISIT_THRESHOLD))
    for a in range(len(edges)):
        scores[a] -= edges[a].visits / (1 + node.visits)
        if edges[a].visits + 1 <= min_visits * edges[a].prior:
            scores[a] += 2


@_jit_no_alloc
def _compute_improved_logits(tree: Any, node: Any, edges: Any, scores: Any) -> None:
    max_visits = 0
    for a in range(len(edges)):
        max_visits = max(max_visits, edges[a].visits)
    weight = (C_VISIT + max_visits) * C_SCALE / _get_q_range(tree)
    mixed_value = _compute_mixed_value(node, edges)
    for a in range(len(edges)):
        scores[a] = edges[a].logit + weight * (edges[a].q if edges[a].visits else mixed_value)


@_jit_no_alloc
def _compute_puct_scores(tree: Any, node: Any, edges: Any, scores: Any) -> None:
    weight, mixed_value = C_PUCT * math.sqrt(1 + node.visits), _compute_mixed_value(node, edges)
    for a in range(len(edges)):
        q = edges[a].q if edges[a].visits else mixed_value
        scores[a] = q / _get_q_range(tree) + weight * edges[a].prior / (1 + edges[a].visits)


@_jit_no_alloc
def _compute_mixed_value(node: Any, edges: Any) -> float:
    """Return the Q-value of unvisited actions: `raw_value` mixed with the visited actions' Q."""
    weighted_sum, prior_sum = 0.0, 1e-300
    for a in range(len(edges)):
        if edges[a].visits:
            weighted_sum += edges[a].prior * edges[a].q
            prior_sum += edges[a].prior
    return (node.raw_value + node.visits * weighted_sum / prior_sum) / (1 + node.visits)


@_jit_no_alloc
def _get_q_range(tree: Any) -> float:
    return max(tree.max_q - tree.min_q, MIN_Q_RANGE)


@_jit_no_alloc
def _set_priors(edges: Any, logits: Any) -> None:
    max_logit, total = np.float64(logits[_argmax(logits)]), 0.0
    for a in range(len(edges)):
        edges[a].logit = logits[a] - max_logit
        edges[a].prior = math.exp(edges[a].logit)
        total += edges[a].prior
    for a in range(len(edges)):
        edges[a].prior /= total


@_jit_no_alloc
def _softmax(scores: Any) -> None:
    max_score, total = scores[_argmax(scores)], 0.0
    for a in range(len(scores)):
        scores[a] = math.exp(scores[a] - max_score)
        total += scores[a]
    for a in range(len(scores)):
        scores[a] /= total


@_jit_no_alloc
def _argmax(scores: Any) -> int:
    best = 0
    for a in range(1, len(scores)):
        if scores[a] > scores[best]:
            best = a
    return best


@_jit_no_alloc
def _masked_argmax(scores: Any, mask: Any) -> int:
    best = -1
    for a in range(len(scores)):
        if mask[a] and (best < 0 or scores[a] > scores[best]):
            best = a
    return best


@_jit_no_alloc
def _masked_argmin(scores: Any, mask: Any) -> int:
    worst = -1
    for a in range(len(scores)):
        if mask[a] and (worst < 0 or scores[a] <= scores[worst]):
            worst = a
    return worst
