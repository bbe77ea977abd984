"""Clips of eight words that are nothing but vowels, from a small formant synthesizer."""

import math
import random
import struct
import wave
from pathlib import Path

RATE = 16_000
# The first two formants in hertz: men's averages, from Peterson and Barney (1952).
AH, EE, EH, OO = (730, 1090), (270, 2290), (530, 1840), (300, 870)
WORDS = {
    "eye": [AH, EE],
    "ow": [AH, OO],
    "way": [OO, EH, EE],
    "we": [OO, EE],
    "why": [OO, AH, EE],
    "wow": [OO, AH, OO],
    "yeah": [EE, EH],
    "you": [EE, OO],
}
# The poles' radius of a resonance that is 90 Hz wide.
RADIUS = math.exp(-math.pi * 90 / RATE)


def resonate(sound: list[float], frequencies: list[float]) -> list[float]:
    """A resonator that glides through these frequencies."""
    made = [0.0, 0.0]
    for at, value in enumerate(sound):
        stage, share = divmod(at / len(sound) * (len(frequencies) - 1), 1)
        start, end = frequencies[int(stage)], frequencies[int(stage) + 1]
        feedback = 2 * RADIUS * math.cos(math.tau * (start + share * (end - start)) / RATE)
        made.append(value + feedback * made[-1] - RADIUS**2 * made[-2])
    return made[2:]


def say(vowels: list[tuple[int, int]], rng: random.Random) -> list[float]:
    """At a pitch, pace and loudness of its own, with noise before, during and after it."""
    period, length = rng.randint(65, 180), int(rng.uniform(0.25, 0.7) * RATE)
    sound = [math.sin(math.pi * at / length) * (at % period == 0) for at in range(length)]
    throat = rng.uniform(0.9, 1.25)
    for formant in zip(*vowels, strict=True):
        sound = resonate(sound, [throat * hertz * rng.uniform(0.9, 1.1) for hertz in formant])
    gain, noise = rng.uniform(0.2, 0.8) / max(map(abs, sound)), rng.uniform(0.005, 0.15)
    before, after = ([0.0] * rng.randrange(RATE // 6) for _ in range(2))
    return [gain * value + noise * rng.uniform(-1, 1) for value in before + sound + after]


def write(out: Path, counts: dict[str, int]) -> None:
    for split, count in counts.items():
        rng, words = random.Random(split), list(WORDS)
        for nth in range(count):
            word = words[nth % len(words)]
            values = [round(32767 * value) for value in say(WORDS[word], rng)]
            (out / split / word).mkdir(parents=True, exist_ok=True)
            with wave.open(str(out / split / word / f"{nth:05}.wav"), "wb") as file:
                file.setparams((1, 2, RATE, len(values), "NONE", ""))
                file.writeframes(struct.pack(f"={len(values)}h", *values))
