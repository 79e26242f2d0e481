"""What the gateway says and understands in a chat. A policy can set all of it, for other languages."""

from functools import cached_property
from string import Formatter
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from gateway.config.values import Name, Names, Section
from gateway.core.nearest import suggestion
from gateway.core.units import DAY, HOUR, MINUTE

Spellings = Annotated[Names, Field(min_length=1)]
Unit = tuple[Name, Name]


def _placeholders(*known: str) -> AfterValidator:
    def check(text: str) -> str:
        for _, name, form, conversion in Formatter().parse(text):
            if name is not None and name not in known:
                raise ValueError(f'there is no placeholder "{name}"{suggestion(name, known)}')
            if form or conversion:
                raise ValueError(f"write the placeholder as {{{name}}}, with nothing after its name")
        return text

    return AfterValidator(check)


class Words(Section):
    """Of several spellings, all are understood and the first is shown."""

    yes: Spellings = ("yes",)
    no: Spellings = ("no",)
    always: Spellings = ("always",)
    polite: Names = Field(("please", "thanks", "thank you"), description="These may stand beside a yes.")
    approve: Spellings = ("approve",)
    deny: Spellings = ("deny",)

    default_summary: Annotated[Name, _placeholders("tool")] = "Run {tool}?"
    reply: Annotated[Name, _placeholders("yes", "no", "time")] = 'Reply "{yes}" or "{no}" within {time}.'
    reply_or_always: Annotated[Name, _placeholders("yes", "no", "always", "time")] = (
        'Reply "{yes}", "{no}" or, for the rest of this conversation, "{always}" within {time}.'
    )
    labelled: Annotated[Name, _placeholders("labels")] = (
        "This conversation has read content that is {labels}."
    )
    copied: Annotated[Name, _placeholders("argument", "source")] = (
        'The argument "{argument}" comes from {source}, and not from the user.'
    )
    not_typed: Annotated[Name, _placeholders("argument")] = 'The user did not type the argument "{argument}".'
    result_of: Annotated[Name, _placeholders("tool")] = "a result of {tool}"
    attachment: Name = "an attachment"
    waiting: Annotated[Name, _placeholders("approvers", "time")] = (
        "This waits for approval by {approvers}, for up to {time}."
    )
    repeated: Annotated[Name, _placeholders("time")] = "The same call was already made {time} ago."
    repeated_failed: Annotated[Name, _placeholders("time")] = "The same call ended in an error {time} ago."
    repeated_unknown: Annotated[Name, _placeholders("time")] = (
        "The same call was started {time} ago, and it may have gone through."
    )
    maybe_served: Name = "This request may have been carried out already."
    needs_account: Annotated[Name, _placeholders("tool", "source")] = (
        "{tool} needs your own {source} account."
    )
    connect: Annotated[Name, _placeholders("source", "link", "time")] = (
        "Connect your {source} account at {link} within {time}, and the call will go on."
    )
    withdrawn: Annotated[Name, _placeholders("summary")] = "This was withdrawn, and will not run: {summary}"
    answered: Annotated[Name, _placeholders("summary", "outcome")] = "{summary} ({outcome})"
    not_found: Annotated[Name, _placeholders("id")] = "No approval {id} is waiting for you."

    second: Unit = Field(("second", "seconds"), description="The singular and the plural.")
    minute: Unit = Field(("minute", "minutes"), description="The singular and the plural.")
    hour: Unit = Field(("hour", "hours"), description="The singular and the plural.")
    day: Unit = Field(("day", "days"), description="The singular and the plural.")

    @model_validator(mode="after")
    def _one_meaning_each(self) -> Self:
        consent = {word.casefold() for word in (*self.yes, *self.always, *self.approve)}
        for word in (*self.no, *self.deny):
            if word.casefold() in consent:
                raise ValueError(f'"{word}" cannot both accept and refuse')
        return self

    @cached_property
    def openings(self) -> tuple[str, ...]:
        """Every answer begins with one of these, once its case is folded."""
        return tuple(
            word.casefold() for word in (*self.yes, *self.no, *self.always, *self.approve, *self.deny)
        )

    def duration(self, seconds: float) -> str:
        """In the largest unit that is exact or that fits twice: "1 hour", "90 minutes", "2 hours"."""
        whole = max(round(seconds), 0) if seconds < 2 * MINUTE else round(seconds / MINUTE) * MINUTE
        units = ((DAY, self.day), (HOUR, self.hour), (MINUTE, self.minute))
        fitting = ((size, names) for size, names in units if whole == size or whole >= 2 * size)
        size, (one, many) = next(fitting, (1, self.second))
        return f"{whole // size} {one if whole // size == 1 else many}"
