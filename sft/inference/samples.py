"""Drawing replies to problems, and reading them as a reward takes them."""

from collections.abc import Collection, Sequence

from sft.data.problems import Problem
from sft.inference.engine import Completion, Engine, Request
from sft.inference.questions import call_mark
from sft.metrics.answers import Answer, Reply
from sft.metrics.rewards import Sample
from sft.models.decoder import Decoder
from sft.rendering.conversation import Message
from sft.rendering.renderer import Renderer
from sft.setup.run_spec import RunSpec


def draw(spec: RunSpec, model: Decoder, stops: Collection[int], requests: Sequence[Request]) -> list[list[int]]:
    """The `reply_ids` for requests that are numbered from 0."""
    replies = {}
    for grown in Engine.for_run(spec, model, stops).run(requests):
        replies |= {x.number: reply_ids(x) for x in grown if x.finish_reason}
    return [replies[number] for number in range(len(requests))]


def reply_ids(completion: Completion) -> list[int]:
    """With the stop token, unless the reply was cut off."""
    return completion.tokens + ([] if completion.stop_token is None else [completion.stop_token])


class SampleReader:
    def __init__(self, renderer: Renderer, stops: Collection[int]) -> None:
        self._renderer, self._stops, self._call_mark = renderer, stops, call_mark(renderer)

    def sample(self, problem: Problem, ids: list[int]) -> Sample:
        """As in TRL, a function gets text for a prompt that is text, and messages for one that is turns."""
        text, reference = self.text(ids), problem.reference or ""
        message, expected = self.parse(problem, text), self.parse(problem, reference)
        parsed = Reply.of_message(message, self._call_mark), Reply.of_message(expected, self._call_mark)
        answer = Answer(text, reference, self.has_stopped(ids), parsed)
        turns = problem.conversation.messages
        plain = self._renderer.tokenizer.decode(
            self._without_stop(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        if not problem.is_chat:
            return Sample(problem.where, turns[-1]["content"], plain, ids, problem.cells, answer)
        reply = message if "tool_calls" in message else {"role": "assistant", "content": plain}
        return Sample(problem.where, turns, [reply], ids, problem.cells, answer)

    def has_stopped(self, ids: list[int]) -> bool:
        return ids[-1] in self._stops

    def text(self, ids: list[int]) -> str:
        return self._renderer.decode(self._without_stop(ids))

    def parse(self, problem: Problem, text: str) -> Message:
        """The reply as a message, which has `reasoning_content` and `tool_calls` only if it makes use of them."""
        message = self._renderer.parse_text(text, tools=problem.conversation.tools, prompt=problem.tokens)
        return {key: value for key, value in message.items() if value or key == "content"}

    def _without_stop(self, ids: list[int]) -> list[int]:
        return ids[:-1] if self.has_stopped(ids) else ids
