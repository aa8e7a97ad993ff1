"""Choosing the columns that hold a file's prompts, and reading a record by them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sft.data.dialects import pairs, records
from sft.data.dialects.fields import RecordNotes, plain_key
from sft.data.dialects.images import RecordImages
from sft.data.dialects.prompt_template import PromptTemplate, read_template
from sft.data.dialects.shapes import PAIRS, SYSTEM_COLUMNS, TURN_COLUMNS
from sft.data.dialects.transcripts import unwrap_prompt
from sft.data.dialects.turns import role_of
from sft.data.dialects.values import is_empty
from sft.data.files.reading import column_name
from sft.rendering.conversation import BadRow, Conversation

CONVERSATION_COLUMNS = (*TURN_COLUMNS, "contents")
# The names that are spelled out are the prompts of `records.DIALECTS`, and `text`.
PROMPT_COLUMNS = {*CONVERSATION_COLUMNS, *(prompt for prompt, _ in PAIRS), "query", "problem", "input_text", "text"}
PROMPT_ROLES = ("prompt", "turns", "text")
# The roles of the other columns that the model sees, and what a message calls them.
CONTEXT_ROLES = {"system": "system prompt", "input": "prompt's input", "history": "earlier turns", "tools": "tools"}
# The role that training gives a column beside a prompt.
USUAL_ROLES = {
    **dict.fromkeys(SYSTEM_COLUMNS, "system"),
    **dict.fromkeys(("input", "context"), "input"),
    **{"history": "history", "tools": "tools"},
    **records.ALIASES,
}
CONTENT_KEYS = {"content", "value", "parts", "toolcalls", "functioncall"}


@dataclass(frozen=True)
class PromptColumns:
    """The columns that every record of one file is read by. Names are lower-cased."""

    prompt: str
    """With `template`, this fills its first column."""
    context: Mapping[str, str]
    """The other columns that the model sees, each with one of `CONTEXT_ROLES`."""
    may_hold_request: bool = False
    """Whether the prompt may be an object of messages and tools, as in OpenAI's preference data."""
    template: PromptTemplate | None = None
    generation_prompt: str = ""
    image_columns: Sequence[str] = ()
    """Those that may hold images, if the model takes any."""

    def __str__(self) -> str:
        others = [f"{name} as the {CONTEXT_ROLES[role]}" for name, role in self.context.items()]
        prompt = (
            f"{', '.join(self._asking)} into prompt_template"
            if self.template
            else f"the column {self.prompt} as the prompt"
        )
        return ", ".join([prompt, *others])

    @property
    def _asking(self) -> tuple[str, ...]:
        return (self.prompt, *(self.template.columns[1:] if self.template else ()))

    def uses(self, key: str) -> bool:
        return column_name(key) in (*self._asking, *self.context, *self.image_columns)

    def read(self, record: Mapping[str, Any], images: RecordImages) -> Conversation:
        """The record's conversation, without the replies at its end."""
        used = [key for key in record if self.uses(key)]
        cells = {column_name(key): record[key] for key in used}
        if len(cells) < len(used):
            raise BadRow(f"two of the columns {', '.join(used)} differ only in case or spaces.")
        cells, image_columns, given = images.take(cells, self._asking, RecordNotes())
        asked, standard = cells.get(self.prompt), {}
        if self.template:
            asked = [self.template.turn(dict(zip(self.template.columns, map(cells.get, self._asking), strict=True)))]
        elif self.may_hold_request and isinstance(asked, Mapping) and "messages" in asked:
            asked, standard = asked["messages"], {"tools": asked.get("tools")}
        for name, role in self.context.items():
            if not is_empty(cells.get(name)) and records.holds_its_role(name, cells[name]):
                standard.setdefault(role, cells[name])
        # With a stand-in for the reply, the record is read exactly as it would be for training.
        found = records.read_record(standard | {"instruction": self._asked(asked), "output": "?"}, (), RecordNotes())
        assert isinstance(found, Conversation)
        if self.prompt not in CONVERSATION_COLUMNS:
            found = unwrap_prompt(found, self.generation_prompt, RecordNotes())
        messages = list(found.messages)
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if all(message["role"] == "system" for message in messages):
            raise BadRow(f"{self.prompt} has no turn to reply to.")
        return images.place(Conversation(messages, found.tools), given if image_columns else None)

    def _asked(self, cell: Any) -> Any:
        """The prompt's cell. Replies at its end are taken off before they are checked, as they may be blanks."""
        if is_empty(cell):
            raise BadRow(f"{self.prompt} is empty.")
        turns = records.as_turns(self.prompt, cell)
        if turns is None and self.prompt in CONVERSATION_COLUMNS and not isinstance(cell, str):
            raise BadRow(f"{self.prompt} must be a list of turns, each with a role and content.")
        while turns and turns[1:] and role_of(turns[-1]) == "assistant":
            turns = turns[:-1]
        return cell if turns is None else turns


@dataclass(frozen=True)
class PromptHeader:
    """A `tables.Header` that names a prompt. No reply column is needed."""

    trained: Mapping[str, str]
    """The role of each column that the run trained on. Empty if that is not known."""
    chosen: Sequence[str] = ()
    """`train_data_columns`, if the user gave it for this input."""
    input_column: str | None = None
    has_system_prompt: bool = False
    prompt_template: str | None = None
    generation_prompt: str = ""
    """What the model's template adds to ask for a reply."""
    key: str = "input_column"
    """The key that names the prompt's column, for messages."""
    images: RecordImages = field(default_factory=RecordImages)
    keeps_cells = True

    def fits(self, cells: Sequence[Any]) -> bool:
        return bool(self._candidates([column_name(cell) for cell in cells]))

    def find(self, top: Sequence[Sequence[Any]]) -> int | None:
        """A word such as `user`, under a row as wide as its own, is a cell of the data and no header."""
        widest = 0
        for index, cells in enumerate(top):
            names = [column_name(cell) for cell in cells if str(cell).strip()]
            is_expected = any(name == self._named or self.trained.get(name) in PROMPT_ROLES for name in names)
            is_expected |= self._template(names) is not None
            may_be_data = not is_expected or any(map(str.isdigit, names))
            if self.fits(cells) and not (may_be_data and 1 < len(names) <= widest):
                return index
            widest = max(widest, len(names))
        return None

    def no_header(self, columns: Sequence[str]) -> str:
        found = f"found the columns {', '.join(columns) or '(none)'}"
        if self.input_column:
            return f"input_column={self.input_column} does not fit: {found}."
        if template := read_template(self.prompt_template):
            return f"{template.misfit(columns)} If one column holds the whole prompt, name it: {self.key}=NAME"
        if self.chosen:
            return f"train_data_columns={','.join(self.chosen)} does not fit: {found}."
        prompts = [name for name, role in self.trained.items() if role in PROMPT_ROLES]
        trained = f" The run trained on {', '.join(prompts)}." if prompts else ""
        return f"{found}, and none is known to hold a prompt.{trained} Name it: {self.key}=NAME"

    def choose(self, keys: Collection[str]) -> PromptColumns:
        """`keys` are all that any record of the file has. Raises `BadRow` unless they give one prompt."""
        columns = list(dict.fromkeys(map(column_name, keys)))
        candidates = self._candidates(columns)
        if not candidates or not all(column_name(name) in columns for name in self.chosen[:-2]):
            raise BadRow(self.no_header(list(keys)))
        if len(candidates) > 1:
            raise BadRow(f"the columns {' and '.join(candidates)} may each hold the prompt. Name it: {self.key}=NAME")
        prompt, template = candidates[0], self._template(columns)
        roles, taken = self._context_roles(prompt), {prompt}
        if template:
            roles = {name: role for name, role in roles.items() if role != "input"}
            taken |= set(template.columns)
        context = {name: role for name, role in roles.items() if name in columns and name not in taken}
        is_preference = not self.trained or pairs.reply_columns(self.trained) is not None
        may_hold_request, images = prompt == "input" and is_preference, self._image_columns(columns)
        return PromptColumns(prompt, context, may_hold_request, template, self.generation_prompt, images)

    def _image_columns(self, columns: Sequence[str]) -> list[str]:
        found = self.images.columns(columns)
        return found if found and self.images.processor() else []

    def _template(self, columns: Sequence[str]) -> PromptTemplate | None:
        """`input_column` fills a template that has one column, and takes the place of one that has more."""
        template = read_template(self.prompt_template)
        if template and self.input_column:
            return None if template.columns[1:] else template
        return template if template and template.is_for(columns) else None

    @property
    def _named(self) -> str | None:
        """The prompt's column, if the user named it. In `chosen` it stands before the reply, or alone."""
        names = [self.input_column] if self.input_column else self.chosen[-2:]
        return column_name(names[0]) if names else None

    def _candidates(self, columns: Sequence[str]) -> list[str]:
        if not self.input_column and (template := self._template(columns)):
            return [template.columns[0]] if template.fits(columns) else []
        if self._named:
            return [self._named] if self._named in columns else []
        if trained := [name for name in columns if self.trained.get(name) in PROMPT_ROLES]:
            return trained
        known = [name for name in columns if name in PROMPT_COLUMNS and name not in self.trained]
        prompts = [name for name, role in self.trained.items() if role in (*PROMPT_ROLES, "template")]
        # An image is the whole prompt if the run was trained so, or if nothing else can be.
        is_image_alone = len(self.images.columns(prompts)) == len(prompts) if prompts else not known
        if is_image_alone and (images := self._image_columns(columns)):
            return images[:1]
        return [name for name in known if name != "input" or "instruction" not in known]

    def _context_roles(self, prompt: str) -> dict[str, str]:
        if self.trained or self._named or prompt == "text":
            roles = {name: role for name, role in self.trained.items() if role in CONTEXT_ROLES}
        else:
            # With no run to go by, a known shape is read as training reads it, but no column replaces a system prompt.
            unused = {"input", "history"} if prompt in CONVERSATION_COLUMNS else set()
            unused |= {"system"} if self.has_system_prompt else set()
            roles = {name: role for name, role in USUAL_ROLES.items() if role not in unused}
        if len(self.chosen) == 3 and not self.prompt_template:
            roles = {name: role for name, role in roles.items() if role != "system"}
            roles[column_name(self.chosen[0])] = "system"
        return roles


def chosen_roles(chosen: Sequence[str]) -> dict[str, str]:
    """The role of each of `train_data_columns`."""
    roles = ("system", "prompt", "reply")[-len(chosen) :] if chosen[1:] else ("prompt",)
    return dict(zip(map(column_name, chosen), roles, strict=False))


def is_conversation(items: Sequence[Any]) -> bool:
    """Whether a list holds the turns of one conversation, as opposed to records or prompts."""

    def is_turn(item: Any) -> bool:
        keys = set(map(plain_key, item)) if isinstance(item, dict) else set()
        has_role = "role" in keys and keys <= {"role", "content"}
        return has_role or bool(keys & CONTENT_KEYS and role_of(item))

    return any(map(is_turn, items))
