"""Chat logs, as OpenAI's `messages` or ShareGPT's `conversations`."""

from typing import Any

from fxquant.cli.texts import starts_with_bos
from fxquant.errors import DataError, summary

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}


class Chat:
    """`where` names the file and the line, for messages."""

    def __init__(self, turns: list[Any], where: str) -> None:
        self.where = where
        self.messages = [self._message(turn, number) for number, turn in enumerate(turns, 1)]

    def _message(self, turn: Any, number: int) -> dict[str, Any]:
        if isinstance(turn, dict) and "from" in turn and "value" in turn:
            turn = {"role": turn["from"], "content": turn["value"]}
        is_message = isinstance(turn, dict) and isinstance(turn.get("role"), str)
        if not is_message or not ("content" in turn or "tool_calls" in turn):
            raise DataError(f"{self.where}: turn {number} has neither `role` and `content` nor `from` and `value`")
        content = turn.get("content") or ""
        if isinstance(content, list):  # Among the parts there may be pictures, which a text model does not read.
            parts = [part.get("text") if isinstance(part, dict) else part for part in content]
            content = "".join(part for part in parts if isinstance(part, str))
        if not isinstance(content, str):
            raise DataError(f"{self.where}: the content of turn {number} is not text")
        role = turn["role"].lower()
        return turn | {"role": _ROLES.get(role, role), "content": content}

    @property
    def texts(self) -> list[str]:
        """What is said in each turn."""
        return [message["content"].strip() for message in self.messages if message["content"].strip()]

    def through_template(self, tokenizer: Any) -> str:
        try:
            return str(tokenizer.apply_chat_template(self.messages, tokenize=False))
        except Exception as error:
            raise DataError(f"{self.where}: the model's chat template refuses this chat: {summary(error)}") from error


def without_bos(text: str, tokenizer: Any) -> str:
    """A chat template writes the first token itself, and the tokenizer would add a second."""
    return text.removeprefix(tokenizer.bos_token) if starts_with_bos(tokenizer) else text
