"""Findings about the limits of an inference. Each class formats its message."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import ClassVar


class Note(StrEnum):
    """The annotation of an estimate in a table."""

    UNCONVERGED = "NOT converged"
    PRIOR_ONLY = "prior only"
    UNIDENTIFIABLE = "not identifiable"
    NO_SPECIES = "no species in this regime"
    NO_VALUES = "no value of this trait in this regime"
    ONE_SIDED = "bounded on one side only"
    FAR_OUTSIDE = "far outside the data"
    MOSTLY_PRIOR = "mostly prior"
    FROM_PRIOR = "from the prior"
    AT_LOWER = "at its lower limit"
    AT_UPPER = "at its upper limit"


@dataclass(frozen=True)
class Finding:
    """`about` names the quantities concerned, whole or by row; `traits` are those concerned, if not all are."""

    about: tuple[str, ...]
    traits: tuple[str, ...] = field(default=(), kw_only=True)

    kind: ClassVar[Note | None] = None

    @property
    def note(self) -> Note | None:
        return self.kind

    @property
    def message(self) -> str:
        raise NotImplementedError


@dataclass(frozen=True)
class MostlyPrior(Finding):
    kind = Note.MOSTLY_PRIOR

    @property
    def message(self) -> str:
        return f"The data barely narrow the prior of {self.about[0]}."


@dataclass(frozen=True)
class NoiseConfounded(Finding):
    kind = Note.UNIDENTIFIABLE

    @property
    def message(self) -> str:
        return "Under this hypothesis the extra tip variance is unidentifiable from sigma2. Use noise=False."


@dataclass(frozen=True)
class AtLimit(Finding):
    """The likelihood is highest at one `side` of a parameter's range, where the model has a simpler `meaning`."""

    side: str
    meaning: str

    @property
    def note(self) -> Note:
        return Note.AT_LOWER if self.side == "lower" else Note.AT_UPPER

    @property
    def message(self) -> str:
        return (
            f"The maximum is at the {self.side} limit of {self.about[0]}: {self.meaning}. "
            "The value shown is no estimate."
        )


@dataclass(frozen=True)
class FewMembers(Finding):
    """A few trees or paintings (`member_kind`) dominate the averaged likelihood."""

    member_kind: str
    effective: float
    total: int

    MIN_EFFECTIVE_COUNT = 10

    @property
    def message(self) -> str:
        return (
            f"Too few {self.member_kind}: in effect {self.effective:.1f} of the {self.total:,} carry the averaged "
            "likelihood, "
            f"so another sample of {self.member_kind} could give another answer. Supply more, or use Stochastic with a "
            "larger size."
        )
