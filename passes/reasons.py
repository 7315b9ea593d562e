"""Why the compiler made a decision, as data that reports can group without parsing a sentence."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reason:
    """A format string, with the ``figures`` for its ``{}`` fields and the name for its ``{op}`` field."""

    template: str = ""
    figures: tuple[float, ...] = ()
    op: str = ""

    @classmethod
    def plain(cls, text: str) -> "Reason":
        """A reason without fields, from text that may hold braces."""
        return cls(text.replace("{", "{{").replace("}", "}}"))

    def __str__(self) -> str:
        return self.template.format(*self.figures, op=self.op)

    def __bool__(self) -> bool:
        return bool(self.template)

    def within(self, before: str, after: str = "") -> "Reason":
        """This reason between two pieces of plain text."""
        return Reason(
            Reason.plain(before).template + self.template + Reason.plain(after).template,
            self.figures,
            self.op,
        )


NO_REASON = Reason()
