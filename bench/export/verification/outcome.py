"""What a verification has checked, found wrong and left unchecked."""

from collections import Counter
from dataclasses import dataclass, field

UNCHECKED = 3
"""The exit status where nothing is wrong, but something that could be checked wasn't."""

NEVER_CHECKED = (
    "That an image which no attack broke is robust. That is only the author's word, which --attack tries on a sample.",
    "That the images and labels are the data set's own, and that no defence was fitted on them.",
    "The timings, the memory, the counts of passes, and each example's margin.",
    "The flags, the audit's tests of its attacks, and how many other settings were tried.",
    "The names of the models, defences and attacks, and the parameters that are shown for them.",
)


@dataclass(repr=False)
class Verification:
    """The outcome of `verify`. Each list holds sentences for the user."""

    problems: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """What could have been checked and wasn't, each with the cure."""
    limits: list[str] = field(default_factory=list)
    """What can't be checked in these results, besides `NEVER_CHECKED`."""
    checked: Counter[str] = field(default_factory=Counter)
    """How many things of each kind were checked, by what they are called."""
    examples: int = 0
    """How many adversarial examples were checked."""
    without_evidence: int = 0
    """How many images are called broken, though their examples weren't kept."""

    @property
    def exit_status(self) -> int:
        """0 if all is well, 1 for a problem, and `UNCHECKED` if a check was skipped."""
        if self.problems:
            return 1
        return UNCHECKED if self.skipped else 0

    @property
    def passed(self) -> bool:
        """Whether all that can be checked was checked, and holds."""
        return self.exit_status == 0

    def __repr__(self) -> str:
        """Each problem, their number, and then what was and wasn't checked."""
        problems = list(dict.fromkeys(self.problems))  # experiments that share a file report it once
        limits = [*self.limits, *NEVER_CHECKED]
        if self.without_evidence:
            limits.insert(0, f"{self.without_evidence:,} more examples, which were found under --no-evidence.")
        sections = {
            "Checked": [f"{count:,} {kind}." for kind, count in self.checked.items() if count],
            "Can't be checked": limits,
            "NOT CHECKED, so this is no pass": self.skipped,
        }
        lines = [*problems, f"{self.examples:,} adversarial images checked: {len(problems)} problem(s)."]
        for title, sentences in sections.items():
            if sentences:
                lines += ["", f"{title}:", *(f"  {sentence}" for sentence in dict.fromkeys(sentences))]
        return "\n".join(lines) + "\n"
