"""Reading as much bash as it takes to tell where a body ends, and which variables it expands.

A `}` where a command could start closes a group, and with no group open it closes the body. Anywhere else it is a plain
character to bash, and yet `{ echo hi }` is a whole body. Such a brace ends the body if a workflow goes on after it.
"""

import re
from collections.abc import Callable
from enum import Enum, auto

from tapeflow.errors import Source, Span, TapeflowError

MAX_NESTING = 100

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*")
_OPERATOR = re.compile(r";;&?|;&|<<<|<<-?|[<>]\(|[<>][&|>]?|&>>?|\(\(|[\n#;&|(){}]")
_WORD_STOP = re.compile(r"""[ \t\n;&|<>(){}\\'"`$]""")
_REGEX_STOP = re.compile(r"""[ \t\n()\\'"`$]""")
_INDEXED_NAME = re.compile(r"""\w+\[[^\]\n'"`]{0,200}\]\+?=""")
_DELIMITER = re.compile(r"""(?:[^ \t\n;&|<>()\\'"]|\\.|'[^']*'|"[^"]*")+""")
_SINGLE_QUOTED = re.compile(r"'[^']*+'")
_ANSI_QUOTED = re.compile(r"\$'(?:[^'\\]|\\.)*+'", re.DOTALL)
_BACKQUOTED = re.compile(r"`(?:[^`\\]|\\.)*+`", re.DOTALL)
_EXPANSION = re.compile(r"(?<!\\)\$(?:\{[!#]?)?([A-Za-z_]\w*)", re.ASCII)
_REST_OF_LINE = re.compile(r"[^\n]*")
_BEFORE_THE_MARGIN = re.compile(r"[ \t]*+(?:(?:#|//)[^\n]*+)?\s*+(?<=\n)")
_BLOCK_START = re.compile(r"(?:task|func|package|submitter|versioner|summary|plan|action|of) +\w|global\s*\{")
_STOP_WITHIN = {
    '"': re.compile(r'["\\`$]'),
    "}": re.compile(r"""[}\\'"`$]"""),
    ")": re.compile(r"""[()\\'"`$]"""),
    "]": re.compile(r"""[][\\'"`$]"""),
}
_STOP_WITHIN_ARRAY = re.compile(r"""[()\\'"`$]|(?<=[ \t\n(])#""")
_BEFORE_A_COMMAND = {"if", "then", "elif", "else", "fi", "while", "until", "do", "done", "!", "time"}


class _Next(Enum):
    """What bash would take the next word for."""

    COMMAND = auto()
    ARGUMENT = auto()
    FUNCTION_NAME = auto()
    CASE_SUBJECT = auto()
    CASE_PATTERN = auto()


def body_end(source: Source, opening: int, workflow_resumes: Callable[[int], bool]) -> int:
    """The index of the brace that closes the one at `opening`."""
    scanner = _Scanner(source, opening + 1, workflow_resumes)
    try:
        return scanner.commands(opening)
    except TapeflowError:
        # Then that brace was the end after all, and the mistake lies in what follows it.
        if scanner.first_doubtful_brace is None:
            raise
        return scanner.first_doubtful_brace


def expansions(body: Span) -> dict[str, Span]:
    """The variables that a body expands, each with its first place."""
    scanner = _Scanner(body.source, body.start + 1, lambda position: position == body.end)
    scanner.commands(body.start)
    return {match[1]: Span(body.source, *match.span()) for match in reversed(scanner.expanded)}


class _Frame:
    """The state of one list of commands: a body, a subshell or a substitution."""

    def __init__(self) -> None:
        self.next = _Next.COMMAND
        self.groups = 0
        self.cases = 0
        self.plain_braces = 0  # opened within the current command, as in `{a,b}`

    def expect(self, following: _Next) -> None:
        if self.next not in (_Next.CASE_SUBJECT, _Next.CASE_PATTERN):
            self.next = following

    def after_word(self, word: str) -> None:
        if word == "esac" and self.cases and self.next in (_Next.COMMAND, _Next.CASE_PATTERN):
            self.cases -= 1
            self.next = _Next.COMMAND
        elif self.next is _Next.CASE_SUBJECT and word == "in":
            self.next = _Next.CASE_PATTERN
        elif self.next is _Next.FUNCTION_NAME or word == "]]":
            self.expect(_Next.COMMAND)
        elif self.next is _Next.COMMAND and word == "case":
            self.cases += 1
            self.next = _Next.CASE_SUBJECT
        elif self.next is _Next.COMMAND and word not in _BEFORE_A_COMMAND:
            self.next = _Next.FUNCTION_NAME if word in ("function", "coproc") else _Next.ARGUMENT


class _Scanner:
    def __init__(self, source: Source, position: int, workflow_resumes: Callable[[int], bool]) -> None:
        self.source = source
        self.text = source.text
        self.position = position
        self.workflow_resumes = workflow_resumes
        self.depth = 0
        self.here_documents: list[tuple[re.Match[str], bool]] = []  # the delimiter, and whether tabs are stripped
        self.expanded: list[re.Match[str]] = []
        self.first_doubtful_brace: int | None = None
        self.may_have_overrun = False  # there are signs that this is no longer bash, but the next block

    def commands(self, opening: int) -> int:
        """Pass over commands, and return the index of the bracket that closes the one at `opening`."""
        self._descend(opening)
        frame = _Frame()
        while True:
            self._skip(_BLANKS)
            start = self.position
            if start >= len(self.text):
                raise self._unclosed(opening)
            if not (operator := self._skip(_OPERATOR)):
                self._command_word(frame)
            elif operator == "{":
                self._opening_brace(frame, opening)
            elif operator == "}":
                if self._closing_brace(frame, opening):
                    break
            elif operator == ")" and frame.next is not _Next.CASE_PATTERN and self.depth > 1:
                break
            else:
                self._operator(frame, operator)
        self.depth -= 1
        return start

    def _operator(self, frame: _Frame, operator: str) -> None:
        if operator == "#":
            self._skip(_REST_OF_LINE)
        elif operator in ("\n", ";", "&", "|"):
            frame.expect(_Next.COMMAND)
            frame.plain_braces = 0
            while operator == "\n" and self.here_documents:
                self._here_document(*self.here_documents.pop(0))
        elif operator[0] == ";":
            frame.next = _Next.CASE_PATTERN if frame.cases else _Next.COMMAND
        elif operator == ")":
            frame.next = _Next.COMMAND
        elif operator == "((":
            self.position -= 1
            self._enclosed(")")
            frame.expect(_Next.COMMAND)
        elif operator == "(":
            if frame.next is not _Next.CASE_PATTERN:
                self.commands(self.position - 1)
                frame.expect(_Next.COMMAND)
        else:
            self._redirection(operator)
            frame.expect(_Next.ARGUMENT)

    def _redirection(self, operator: str) -> None:
        if operator[-1] == "(":
            self.commands(self.position - 1)
        elif operator in ("<<", "<<-"):
            self._skip(_BLANKS)
            if delimiter := _DELIMITER.match(self.text, self.position):
                self.here_documents.append((delimiter, operator == "<<-"))
                self.position = delimiter.end()

    def _opening_brace(self, frame: _Frame, opening: int) -> None:
        alone = self.text[self.position : self.position + 1] in " \t\n("
        if alone and frame.next in (_Next.COMMAND, _Next.FUNCTION_NAME):
            frame.groups += 1
            frame.next = _Next.COMMAND
            return
        if alone and self.may_have_overrun:
            raise self._unclosed(opening)
        frame.plain_braces += 1
        frame.expect(_Next.ARGUMENT)
        self._word(_WORD_STOP)

    def _closing_brace(self, frame: _Frame, opening: int) -> bool:
        """Whether the brace just passed ends the body."""
        if frame.next is _Next.COMMAND and frame.groups:
            frame.groups -= 1
            return False
        if frame.plain_braces:
            frame.plain_braces -= 1
        elif self.depth == 1 and not frame.groups:
            if frame.next is _Next.COMMAND or self.workflow_resumes(self.position):
                return True
            self.first_doubtful_brace = self.first_doubtful_brace or self.position - 1
            on_one_line = self.text.rfind("\n", opening, self.position) < 0
            self.may_have_overrun |= on_one_line or bool(_BEFORE_THE_MARGIN.match(self.text, self.position))
        self._word(_WORD_STOP)
        return False

    def _command_word(self, frame: _Frame) -> None:
        start = self.position
        if frame.next is _Next.COMMAND:
            self.may_have_overrun |= bool(_BLOCK_START.match(self.text, start))
        self._skip(_INDEXED_NAME)
        self._word(_WORD_STOP)
        word = self.text[start : self.position]
        frame.after_word(word)
        if word == "=~":
            self._skip(_BLANKS)
            self._word(_REGEX_STOP)

    def _word(self, stops: re.Pattern[str]) -> None:
        while stop := stops.search(self.text, self.position):
            self.position = stop.start()
            before = self.text[self.position - 1]
            if stop[0] == "(" and (before in "@?*+!=" or stops is _REGEX_STOP):
                self.position += 1
                self._enclosed(")", _STOP_WITHIN_ARRAY if before == "=" else None)
            elif stop[0] in "\\'\"`$":
                self._quotation()
            else:
                return
        self.position = len(self.text)

    def _quotation(self, in_double_quotes: bool = False) -> None:
        """Pass over the escape, quoted text or expansion that starts here."""
        start = self.position
        sign = self.text[start : start + 2]
        self.expanded += filter(None, [_EXPANSION.match(self.text, start)])
        if sign[0] == "\\" or sign == "$$":
            self.position += 2
        elif sign[0] in "'`" or (sign == "$'" and not in_double_quotes):
            if not self._skip({"'": _SINGLE_QUOTED, "`": _BACKQUOTED, "$": _ANSI_QUOTED}[sign[0]]):
                raise self._unclosed(start + (sign[0] == "$"))
            if sign[0] == "`":
                self.expanded += _EXPANSION.finditer(self.text, start, self.position)
        elif sign[0] == '"':
            self.position += 1
            self._enclosed('"')
        elif sign in ("${", "$[") or self.text.startswith("$((", start):
            self.position += 2
            self._enclosed({"${": "}", "$[": "]", "$(": ")"}[sign])
        elif sign == "$(":
            self.position += 2
            self.commands(start + 1)
        else:
            self.position += 1

    def _enclosed(self, closer: str, stops: re.Pattern[str] | None = None) -> None:
        """Pass over text that holds quotations but no commands, from just after its opening sign."""
        opening = self.position - 1
        self._descend(opening)
        while True:
            stop = (stops or _STOP_WITHIN[closer]).search(self.text, self.position)
            if not stop:
                raise self._unclosed(opening)
            self.position = stop.end()
            if stop[0] == closer:
                break
            if stop[0] in "([":
                self._enclosed(closer)
            elif stop[0] == "#":
                self._skip(_REST_OF_LINE)
            else:
                self.position -= 1
                self._quotation(in_double_quotes=closer == '"')
        self.depth -= 1

    def _here_document(self, delimiter: re.Match[str], strip_tabs: bool) -> None:
        word = re.sub(r"""\\(.)|'([^']*)'|"([^"]*)\"""", r"\1\2\3", delimiter[0])
        expands = word == delimiter[0]
        start, continued = self.position, False
        while self.position < len(self.text):
            line = self._skip(_REST_OF_LINE)
            rest = line.lstrip("\t") if strip_tabs else line
            if self.depth > 1 and rest.startswith(f"{word})"):
                self.position -= len(rest) - len(word)
                return
            self.position += 1
            if rest == word and not continued:
                self.expanded += _EXPANSION.finditer(self.text, start, self.position) if expands else ()
                return
            continued = expands and (len(line) - len(line.rstrip("\\"))) % 2 == 1
        raise TapeflowError(
            "this here-document never ends",
            Span(self.source, *delimiter.span()),
            f"End it with a line that holds only {word}, with no space before or after it.",
        )

    def _skip(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self.text, self.position)
        if not match:
            return ""
        self.position = match.end()
        return match[0]

    def _descend(self, opening: int) -> None:
        self.depth += 1
        if self.depth > MAX_NESTING:
            message = f"bash is nested more than {MAX_NESTING} deep here"
            raise TapeflowError(message, Span(self.source, opening, opening + 1), "Move it into a script.")

    def _unclosed(self, opening: int) -> TapeflowError:
        span = Span(self.source, opening, opening + 1)
        if self.depth == 1 and span.text == "{":
            hint = "Add a }. One that follows a # is part of a comment, and a group's needs a ; before it."
            return TapeflowError("this body is never closed", span, hint)
        return TapeflowError(f"this {span.text} in a bash body is never closed", span, "Close it, or escape it.")
