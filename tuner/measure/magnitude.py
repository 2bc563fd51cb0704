"""The local RMS of a tensor: for each element, the size of the values among which it belongs.

A sum that cancels to nearly zero keeps the rounding error of its terms, so an element's own size is too strict a scale
for its error. The whole tensor's RMS is too lax, as one mask value or one large row sets it. The local RMS is a product
of factors, one for each line through the element, fitted an axis at a time as in Tukey's median polish. Each factor is
an RMS that leaves out zeros, mask values and outliers.
"""

import math
from collections.abc import Callable

import torch

_SHORTEST_LINE = 16
_RUN = 64  # consecutive elements that stand for a row, where the rows are too short or there is only one
_SWEEPS = 3
_BATCH = 1 << 22  # elements sorted at once. Long lines are sampled down to about this many in all
_FEWEST_SAMPLES, _WHOLE_SAMPLES = 64, 1 << 14
# The smallest lines are raised to this quantile. A whole row may cancel, as the first of causal attention's dQ does.
_FLOOR_QUANTILE = 1 / 8
# Lines this far below all others are of a size of their own. Chance puts n lines a gap below with odds of gap ** -n.
_LEAST_GAP, _ODDS = 8, 1 << 13
_JITTERED_DRAWS = 8
_ALIKE = 1.02  # a mask is often added to the data, not put in its place

# From a seed, the same tensor as computed from inputs that are rounded another way.
Again = Callable[[int], torch.Tensor]


def local_rms(magnitudes: torch.Tensor, again: Again | None = None) -> torch.Tensor:
    """`magnitudes` are finite and not negative. The result has their shape.

    A few lines far below the rest are either small or cancelled, which no look at the values can tell. So they get a
    scale of their own only if they come out the same `again`, as rounding error does not.
    """
    values = magnitudes.squeeze()
    sample = _sampled(values.reshape(-1), 0, _WHOLE_SAMPLES)
    if int(sample.count_nonzero()) < _FEWEST_SAMPLES:
        sample = _sampled(values[values > 0], 0, _WHOLE_SAMPLES)
    if not len(sample := sample[sample > 0]):
        return torch.zeros_like(magnitudes)
    overall = _overall(sample)
    for mask in _repeated(sample[sample > 16 * overall]):
        values = values.masked_fill(_is_near(values, mask), 0)

    scale, has_small_lines = _polished(values, overall, keeps_small_lines=False)
    scale = scale.view(magnitudes.shape)
    if again is None or not has_small_lines:
        return scale
    strict = _polished(values, overall, keeps_small_lines=True)[0].view(magnitudes.shape)
    small = (4 * strict < scale) & (magnitudes > 0)
    steady = small[small]
    for seed in range(_JITTERED_DRAWS):  # One draw leaves most of an elementwise op's inputs as they were.
        steady &= (again(seed).to(magnitudes)[small].abs() - magnitudes[small]).abs_() <= strict[small] / 8
        if 8 * int(steady.sum()) <= 7 * len(steady):
            return scale
    return torch.where(4 * strict < scale, strict, scale)


def _polished(values: torch.Tensor, overall: float, keeps_small_lines: bool) -> tuple[torch.Tensor, bool]:
    """The scale, and whether some lines stand apart below the others."""
    has_small_lines = False

    def fit(values: torch.Tensor, scale: torch.Tensor, axis: int) -> float:
        """Multiplies each line of `scale` by what it lacks to be that line's RMS. Returns the factors' spread."""
        nonlocal has_small_lines
        own = _line_factors(values, scale, axis)
        floor = _sampled(own.flatten(), 0, _BATCH).nanquantile(_FLOOR_QUANTILE, interpolation="lower").nan_to_num(1.0)
        factors = torch.fmax(own, floor)
        if (largest_small := _below_a_gap(own, floor)) is not None:
            # Not those whose lowest cluster is merely a tail, as a GELU's is.
            outliers = (values > 16 * scale * own.unsqueeze(axis)).count_nonzero(axis)
            is_small = (own <= largest_small) & (16 * outliers <= values.count_nonzero(axis))
            has_small_lines |= bool(is_small.any())
            factors = torch.where(is_small, own, factors) if keeps_small_lines else factors
        factors.masked_fill_((factors > 0.5) & (factors < 1), 1.0)  # sampling noise must not tighten anything
        scale.mul_(factors.unsqueeze(axis))
        return float(factors.max() / factors.min())

    scale = torch.full_like(values, overall, memory_format=torch.contiguous_format)
    if values.dim() > 1 and values.numel() > (width := values.shape[-1]) * max(width, _SHORTEST_LINE):
        fit(values.reshape(-1, width), scale.view(-1, width), 0)  # whole columns first, as the longer lines are surer
    axes = [axis for axis in reversed(range(values.dim())) if values.shape[axis] >= _SHORTEST_LINE]
    # A fit is rough while a later axis still has sizes far apart, so it is then done again.
    for _ in range(_SWEEPS if values.dim() > 1 else 0):
        spreads = [fit(values, scale, axis) for axis in axes]
        if max(spreads[1:], default=1) < 4:
            break
    if (values.dim() < 2 or values.shape[-1] < _SHORTEST_LINE) and values.numel() >= _RUN:
        flat, whole = scale.view(-1), values.numel() // _RUN * _RUN
        last = flat[whole - 1].clone()
        fit(values.reshape(-1)[:whole].view(-1, _RUN), flat[:whole].view(-1, _RUN), 1)
        flat[whole:] *= flat[whole - 1] / last
        # The rest is too short for a factor of its own, unless it lies far below the run before it.
        if len(rest := values.reshape(-1)[whole:]) and (peak := float(rest.max())):
            gap = float(flat[whole:].min()) / peak
            if gap >= max(_LEAST_GAP**2, _ODDS ** (1 / int(rest.count_nonzero()))):
                has_small_lines = True
                flat[whole:] = peak if keeps_small_lines else flat[whole:]
    return scale, has_small_lines


def _below_a_gap(factors: torch.Tensor, floor: torch.Tensor) -> float | None:
    """The largest of the factors that a wide gap parts from the bulk. A long tail, as of a softmax, has no bulk."""
    if not bool((factors * _LEAST_GAP <= floor).any()):
        return None
    ordered = torch.cat((factors[factors < floor].sort().values, floor[None])).double()
    gaps = ordered[1:] / ordered[:-1]
    is_unlikely = gaps ** torch.arange(1, len(ordered), device=gaps.device) >= _ODDS
    below = ordered[:-1][(gaps >= _LEAST_GAP) & is_unlikely & (16 * ordered[1:] >= floor)]
    return float(below[-1]) if len(below) else None


def _overall(sample: torch.Tensor) -> float:
    """The scale that the lines start from. `sample` has no zeros."""
    smallest, distinct = float(sample.min()), sample
    for value in _repeated(sample):
        distinct = distinct[~_is_near(distinct, value)]
    if len(distinct) < 2:
        return min(smallest, 1.0)  # they may all be masks
    if math.isnan(rms := float(_trimmed_rms(sample[None], 1))):
        return float(sample[sample / 1024 <= smallest].max())  # too few to tell an outlier by any but its size
    return rms


def _is_near(values: torch.Tensor, value: float) -> torch.Tensor:
    return (values >= value / _ALIKE) & (values <= min(value * _ALIKE, torch.finfo(values.dtype).max))


def _repeated(sample: torch.Tensor) -> list[float]:
    """The values that each make up a good part of these: masks, which may fill whole lines."""
    ordered = sample.sort().values
    repeats = torch.searchsorted(ordered, ordered * _ALIKE, right=True) - torch.searchsorted(ordered, ordered)
    found: list[float] = []
    for value in ordered[repeats >= max(4, len(ordered) // 8)].tolist():
        if not found or value > found[-1] * _ALIKE:
            found.append(value)
    return found


def _line_factors(values: torch.Tensor, scale: torch.Tensor, axis: int) -> torch.Tensor:
    """The RMS of each line along the axis, in units of `scale`."""
    count = max(_FEWEST_SAMPLES, min(_WHOLE_SAMPLES, _BATCH * values.shape[axis] // values.numel()))
    ratios = (_sampled(values, axis, count) / _sampled(scale, axis, count)).nan_to_num_(nan=0.0).movedim(axis, -1)
    lines = ratios.reshape(-1, ratios.shape[-1])
    factors = torch.cat([_trimmed_rms(batch, len(lines)) for batch in torch.split(lines, _BATCH // lines.shape[1])])
    return factors.view(ratios.shape[:-1])


def _sampled(values: torch.Tensor, axis: int, count: int) -> torch.Tensor:
    if (length := values.shape[axis]) <= count:
        return values
    # Steps of the golden ratio fall in with no period of the data.
    places = torch.arange(count, dtype=torch.float64).mul_((math.sqrt(5) - 1) / 2).frac_().mul_(length).long()
    return values.index_select(axis, places.to(values.device))


def _trimmed_rms(lines: torch.Tensor, line_count: int) -> torch.Tensor:
    """The RMS of each line's lowest cluster of nonzero values. NaN for a line that says nothing of its scale.

    Values that spread over many octaves with no cluster, as a softmax's do, are all kept. `line_count` is the
    whole tensor's.
    """
    ordered = lines.contiguous().sort().values
    length = ordered.shape[1]

    def count_to(limits: torch.Tensor) -> torch.Tensor:
        return torch.searchsorted(ordered, limits, right=True, out_int32=True)

    zeros, rank = count_to(torch.zeros_like(ordered[:, :1])), count_to(ordered)
    nonzero, below = length - zeros, rank - zeros
    # A cluster ends at a value if most of what is smaller lies within four octaves, and little in the next three.
    near, above = rank - count_to(ordered / 16), count_to(ordered * 8) - rank
    is_large = ((near >= 6) & (16 * near >= nonzero)) | (2 * below > nonzero)
    ends = is_large & (5 * near >= 3 * below) & (4 * above <= near)
    # Among a million short lines, some have such a cluster by chance. The fewer its values, the wider its gap must be.
    gaps = ordered.gather(1, (rank + near // 4).clamp_(max=length - 1).long()).div_(ordered).clamp_(min=_LEAST_GAP)
    ends &= gaps.div_(2).log_().mul_(near) >= math.log(_ODDS * line_count)
    # A mask value may outnumber the data by any factor. It stands far above them, and repeats.
    following = torch.cat((ordered[:, 1:], ordered[:, -1:]), 1)
    repeats = count_to(following * _ALIKE) - rank
    ends |= (following > 16 * ordered) & (4 * repeats >= length - rank) & (repeats >= 4)
    limit = 4 * ordered.masked_fill(~ends | (ordered == 0), math.inf).amin(1, keepdim=True)

    kept = ordered.masked_fill(ordered > limit, 0)
    count, peak = kept.count_nonzero(1), kept.amax(1)
    rms = peak * (kept / peak[:, None]).square_().sum(1).div_(count).sqrt_()
    return rms.masked_fill_((count < 4) | (1.01 * rms > peak), math.nan)
