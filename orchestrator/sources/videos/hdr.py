"""HDR to ordinary video. Taken as they are, its values would give pale, grey pictures."""

import functools

import numpy as np

_WHITE_NITS = 203  # of paper or a subtitle in HDR, by ITU-R BT.2408
_HLG_PEAK_NITS = 1000
_KNEE = 0.5  # of white's light. What is darker stays as it is, and all that is brighter shares the rest
_GAMMA = 2.4
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32)


def tone_mapped(pixels: np.ndarray, is_pq: bool) -> np.ndarray:
    """(height, width, 3) uint16 of BT.2020, in PQ or else HLG, to uint8 of BT.709."""
    light = _light(is_pq)[pixels]
    if not is_pq:  # HLG holds the scene's light, which a display shows with more contrast
        light *= (np.einsum("...c,c", light, _LUMINANCE) ** 0.2 * (_HLG_PEAK_NITS / _WHITE_NITS))[..., None]
    red, green, blue = (np.maximum(np.einsum("...c,c", light, row), 0) for row in _TO_BT709)
    brightest = np.maximum(np.maximum(red, green), np.maximum(blue, _KNEE))
    over = (brightest - _KNEE) / (1 - _KNEE)
    factor = (_KNEE + (1 - _KNEE) * over / (1 + over)) / brightest  # one for all three, which keeps the hue
    return (np.stack([red * factor, green * factor, blue * factor], -1) ** (1 / _GAMMA) * 255 + 0.5).astype(np.uint8)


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
