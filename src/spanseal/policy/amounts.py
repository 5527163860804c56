"""Amounts as they were meant, without the noise of binary arithmetic."""

import math
from decimal import Decimal

MAX_NOISE = 1e-6  # What a difference of amounts in the billions can be off by.
MAX_PLACES = 18


def exact(amount: float) -> Decimal:
    """`101.1 - 100.0` is 1.0999999999999943 as a double, and 1.1 here.

    A number that could have been typed is kept. Any other becomes the short decimal that it all but equals, if there
    is one, and else keeps the 15 digits that a double holds.
    """
    if isinstance(amount, int):
        return Decimal(amount)
    if not math.isfinite(amount):
        raise ValueError("The amount is not a number.")
    digits, unit = amount.as_integer_ratio()
    # Subtraction leaves few bits, and an error of about the last one. That can print as a short number by chance.
    noise = 8 / unit if float(f"{amount:.12g}") == amount else MAX_NOISE
    for places in range(13):
        meant = round(amount, places) or 0
        # What is tiny and has all its bits is no leftover of a subtraction, so it does not become zero.
        if abs(meant - amount) <= min(noise, MAX_NOISE, 10 ** -(places + 3)) and (meant or digits.bit_length() <= 40):
            return Decimal(f"{meant:.15g}")
    return Decimal(f"{amount:.15g}")


def cents(amount: float, places: int = 2) -> int:
    """The amount as a count of its smallest unit."""
    if not 0 <= places <= MAX_PLACES:
        raise ValueError(f"The places must be from 0 to {MAX_PLACES}.")
    scaled = exact(amount).scaleb(places)
    if scaled != scaled.to_integral_value() or abs(scaled) >= 2**63:
        raise ValueError(f"The amount has more than {places} decimal places, or is too large.")
    return int(scaled)
