"""Templates render as transformers renders them."""

import pytest
import transformers

from headway.core.errors import HeadwayError, InvalidRequest
from headway.text.chat_template import ChatTemplate
from headway.text.tokenizer import Tokenizer

MESSAGES = [{"role": "user", "content": " <é> "}, {"role": "assistant", "content": "two"}]
ELABORATE = """\
{{- bos_token }}
{% for message in messages %}
    {% if loop.index > 5 %}{% break %}{% endif %}
    {% generation %}{{ message | tojson(indent=1) }}{% endgeneration %}
{% endfor %}
{% if tools is none %}{{ strftime_now('%%') }}{{ mood }}{% endif %}
{{ eos_token }}
"""


def template(folder, source):
    return ChatTemplate(folder, Tokenizer(folder), source)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_template_file_renders_as_in_transformers(tiny, tmp_path, encoding, newline):
    (tmp_path / "t.jinja").write_text(ELABORATE, encoding=encoding, newline=newline)
    expected = transformers.AutoTokenizer.from_pretrained(tiny).apply_chat_template(
        MESSAGES, chat_template=ELABORATE, tokenize=False, mood="calm"
    )
    ours = template(tiny, str(tmp_path / "t.jinja"))
    assert ours.render(MESSAGES, variables={"mood": "calm"}) == expected


def test_an_empty_template_file_is_refused_at_start(tiny, tmp_path):
    (tmp_path / "t.jinja").write_text("\n")
    with pytest.raises(HeadwayError, match=r"t\.jinja is empty"):
        template(tiny, str(tmp_path / "t.jinja"))


def test_a_templates_own_refusal_reaches_the_client(tiny):
    with pytest.raises(InvalidRequest, match="roles must alternate"):
        template(tiny, "{{ raise_exception('roles must alternate') }}").render(MESSAGES)


def test_a_template_is_sandboxed(tiny):
    with pytest.raises(InvalidRequest, match="unsafe"):
        template(tiny, "{{ messages.append(1) }}").render(MESSAGES)


@pytest.mark.parametrize(("source", "named"), [("\n{% if %}", "line 2"), ("no.jinja", "no.jinja")])
def test_a_bad_template_is_refused_at_start(tiny, source, named):
    with pytest.raises(HeadwayError, match=named):
        template(tiny, source)
