"""HDR to ordinary video. Taken as they are, its values would give pale, grey pictures."""

import functools
from collections.abc import Sequence

import numpy as np

_WHITE_NITS = 203  # of paper or a subtitle in HDR, by ITU-R BT.2408
_HLG_PEAK_NITS = 1000
_KNEE = 0.5  # of white's light. What is darker stays as it is, and all that is brighter shares the rest
_GAMMA = 2.4
_LUMINANCE = (0.2627, 0.6780, 0.0593)
_TO_BT709 = ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187))


def tone_mapped(planes: Sequence[np.ndarray], is_pq: bool) -> list[np.ndarray]:
    """Red, green and blue, from uint16 of BT.2020 in PQ or else HLG, to uint8 of BT.709."""
    light = [_light(is_pq)[one] for one in planes]
    if not is_pq:  # HLG holds the scene's light, which a display shows with more contrast
        gain = _mixed(light, _LUMINANCE) ** 0.2 * (_HLG_PEAK_NITS / _WHITE_NITS)
        light = [one * gain for one in light]
    red, green, blue = (np.maximum(_mixed(light, row), 0) for row in _TO_BT709)
    brightest = np.maximum(np.maximum(red, green), np.maximum(blue, _KNEE))
    over = (brightest - _KNEE) / (1 - _KNEE)
    factor = (_KNEE + (1 - _KNEE) * over / (1 + over)) / brightest  # one for all three, which keeps the hue
    return [((one * factor) ** (1 / _GAMMA) * 255 + 0.5).astype(np.uint8) for one in (red, green, blue)]


def _mixed(planes: Sequence[np.ndarray], shares: tuple[float, float, float]) -> np.ndarray:
    return planes[0] * shares[0] + planes[1] * shares[1] + planes[2] * shares[2]


@functools.cache
def _light(is_pq: bool) -> np.ndarray:
    """For each 16-bit value, by ITU-R BT.2100: under PQ in units of white, and under HLG from 0 to 1."""
    signal = np.linspace(0, 1, 1 << 16)
    if is_pq:
        power = signal ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
        return np.asarray(nits / _WHITE_NITS, np.float32)
    upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, signal**2 / 3, upper).astype(np.float32)
