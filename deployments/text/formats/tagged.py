"""Formats in which each argument has tags of its own, and a string has no quotes."""

from typing import Any

from deployments.text.formats.argument_rules import ArgumentRules
from deployments.text.formats.base import NAME, Allowed, Function, ReplyFormat
from deployments.text.formats.lark import Lark
from deployments.text.formats.named_calls import DEEPSEEK_TURNS
from deployments.text.formats.reply import Reply
from deployments.text.formats.stream import Malformed, Parse
from deployments.text.formats.values import read_unquoted

_DSML = "｜DSML｜"


class QwenXml(ReplyFormat):
    """`<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`"""

    name = "qwen_xml"
    opener, closer = call_markers = "<tool_call>", "</tool_call>"
    separator = "</tool_call>\n<tool_call>"

    def read_call(self, reply: Reply) -> Parse[None]:
        stream = reply.stream
        yield from stream.expect("<function=")
        name = yield from stream.span(NAME)
        yield from stream.expect(">")
        reply.start_call(name)
        yield from stream.space()
        while (yield from stream.accept("<parameter=")):
            types = reply.start_argument((yield from stream.text_before(">")))
            yield from stream.accept("\n")
            yield from read_unquoted(reply, types, "\n</parameter>", "</parameter>")
            yield from stream.space()
        yield from stream.expect("</function>")
        reply.end_call()

    def call_rule(self, lark: Lark, function: Function) -> str:
        rules = ArgumentRules(lark, function)

        def member(key: str, schema: Any) -> str:
            value = rules.unquoted(schema, "</parameter>", gap="\n")
            return rf'{lark.text("<parameter=")} {key} ">" "\n" {value} "\n"'

        opening = lark.text(f"\n<function={function['name']}>\n")
        return rf'{opening} {rules.arguments(member)} {lark.text("</function>")} "\n"'


class Glm(ReplyFormat):
    """`<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`"""

    name = "glm"
    opener, closer = "<tool_call>", "</tool_call>"
    call_markers = (opener, closer, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    end_tokens = ("<|observation|>",)

    def read_calls(self, reply: Reply) -> Parse[None]:
        yield from reply.stream.accept(self.opener)
        yield from self.read_call(reply)

    def read_call(self, reply: Reply) -> Parse[None]:
        stream = reply.stream
        yield from stream.space()
        name = yield from stream.span(NAME)
        yield from stream.space()
        if not (yield from stream.peek("<arg_key>", self.closer)):
            raise Malformed
        reply.start_call(name)
        while (yield from stream.accept("<arg_key>")):
            types = reply.start_argument((yield from stream.text_before("</arg_key>")))
            yield from stream.expect("<arg_value>")
            yield from read_unquoted(reply, types, "</arg_value>")
            yield from stream.space()
        yield from stream.expect(self.closer)
        reply.end_call()

    def call_rule(self, lark: Lark, function: Function) -> str:
        """GLM-4.7 writes no newlines between the tags."""
        rules = ArgumentRules(lark, function)

        def member(key: str, schema: Any) -> str:
            key = f"{lark.text('<arg_key>')} {key} {lark.text('</arg_key>')}"
            value = f"{lark.text('<arg_value>')} {rules.unquoted(schema, '</arg_value>')}"
            return rf'{key} "\n"? {value} "\n"?'

        return rf'{lark.text(function["name"])} "\n"? {rules.arguments(member)}'

    def calls_rule(self, lark: Lark, allowed: Allowed) -> str:
        call = f"{allowed.call} {lark.text(self.closer)}"
        return rf'{call} ("\n"? {lark.text(self.opener)} {call})*' if allowed.parallel else call


class DeepSeekV32(ReplyFormat):
    """DSML: `invoke` and `parameter` tags, with an attribute that tells strings from JSON."""

    name = "deepseek_v3.2"
    opener, closer = f"<{_DSML}function_calls>", f"\n</{_DSML}function_calls>"
    call_markers = (_DSML,)
    turn_tokens = DEEPSEEK_TURNS
    _INVOKE, _END_INVOKE = f'<{_DSML}invoke name="', f"</{_DSML}invoke>"
    _PARAMETER, _END_PARAMETER = f'<{_DSML}parameter name="', f"</{_DSML}parameter>"

    def read_call(self, reply: Reply) -> Parse[None]:
        stream = reply.stream
        yield from stream.expect(self._INVOKE)
        name = yield from stream.span(NAME)
        yield from stream.expect('">')
        reply.start_call(name)
        yield from stream.space()
        while (yield from stream.accept(self._PARAMETER)):
            types = reply.start_argument((yield from stream.text_before('"')))
            is_string = '"true"' in (yield from stream.text_before(">"))
            if is_string and (not types or "string" in types):
                types = frozenset({"string"})
            yield from read_unquoted(reply, types, self._END_PARAMETER)
            yield from stream.space()
        yield from stream.expect(self._END_INVOKE)
        reply.end_call()

    def call_rule(self, lark: Lark, function: Function) -> str:
        rules, end = ArgumentRules(lark, function), self._END_PARAMETER
        as_string, as_json = lark.text('true">'), lark.text('false">')

        def member(key: str, schema: Any) -> str:
            values = []
            for each in rules.alternatives(schema):
                if each.get("type", "string") == "string":
                    values.append(f"{as_string} {rules.string_through(each, end)}")
                if each.get("type") != "string":
                    values.append(f"{as_json} {rules.json(each)} {lark.text(end)}")
            attribute = lark.text('" string="')
            return rf'{lark.text(self._PARAMETER)} {key} {attribute} {lark.one_of(values)} "\n"'

        opening = lark.text(f'\n{self._INVOKE}{function["name"]}">\n')
        return f"{opening} {rules.arguments(member)} {lark.text(self._END_INVOKE)}"
