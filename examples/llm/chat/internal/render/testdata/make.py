"""Writes spaces.json: what Python's Jinja, set up as in transformers, makes of each template. Run it here."""
import json

from jinja2.sandbox import ImmutableSandboxedEnvironment

SPACES = "".join(c for c in map(chr, range(0x3001)) if c.isspace())
CONTENT = SPACES + "r\u200b a\x1cb\u3000c\ufeffr\r\n" + SPACES
USES = ["m|trim", "m | trim()", "m|trim|upper", "m|trim(' \\t\\n')", "m.strip()", "m.lstrip()", "m.rstrip( )", "m.strip(none)",
        "m.split()|join('/')", "m.split(None)[1]", "m.strip().strip('\\r\\n')", "m.strip('\\u3000\\x1c\\t\\n\\v\\f')", "[m, ' a']|map('trim')|join",
        "'x' + m|trim + 'x'", "'.strip() |trim \\d \\\\ \\' \\\"'", "'a\\\nb\nc'"]
TEMPLATES = ["{% set m = messages[0].content %}[{{ " + use + " }}]" for use in USES] + [
    "{% filter trim %}{{ messages[0].content }}{% filter trim | upper %} a {% endfilter %}\u00a0{% endfilter %}",
    "a\u00a0\u3000\x1c {{- 1 -}} \f\u2003b",
    "a\n\u00a0\t{% if true %}\nb\n \x0b{# c #}\n\n c {% endif %} d",
    "  {% if true %}  {% endif %}\n  {{ 1 }}\n",
    "a\n  {%+ if true +%}\nb{%- endif -%}\n\n{{+ 1 }}\r\n\r\n",
    "a {{ 1 }}{%- if true -%}{{ 2 }} b{% endif %}{{ 3 }}\nc",
    "a\n {% raw %}\n{{ b }}{%- c %} \"\\\n {% endraw %}\nd {%- raw -%} e {%- endraw -%} f",
    "{# it's -#} a {#- b #}{{ '%}}' }} } {",
]
environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
cases = [{"source": t, "content": CONTENT if "messages" in t else "", "want": environment.from_string(t).render(messages=[{"content": CONTENT}])}
         for t in TEMPLATES]
with open("spaces.json", "w") as f:
    f.write("[\n%s\n]\n" % ",\n".join(map(json.dumps, cases)))
