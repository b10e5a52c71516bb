"""Writes cases.json: what Python's Jinja, set up as in transformers, makes of each template. Run it here."""
import json
import re

from transformers.utils.chat_template_utils import _compile_jinja_template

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
DATA = r"""{"items": [1.0, 1e16, 1e-5, 0.1, -0.0, 1E2, 1e999, 12345678901234567890, null, true], "Z": {}, "b": [], "b": [[]],
"keys": "<é \u2028\u007f\u0001\b\"'\\\n🦙", "it's": [{"n": 2, "s": "x"}, {"n": 1, "s": "Y"}]}"""
VALUES = ["v|tojson", "v|tojson(indent=2)", "v|tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':'))", "v", "v['items']|join(' ')",
          "v['items']|map('string')|list", "none", "v.items()|list|length", "v.keys()|list", "v.values()|list", "v|dictsort|length", "v|list|sort",
          "v[\"it's\"]|sort(attribute='n')|map(attribute='s')|map('upper')|join", "dict(v.Z, a=1, **{'c': 2})", "2 ** 3 == 8"]
VALUES += [f"{text!r}.{method}" for text in [" é🦙 ab,cD,e'f\x1c\tg_h ", ""] for method in [
    "split(',', 1)[-1]", "split(sep=',', maxsplit=0)", "split(',', -1)", "split(None, 1)", "split(maxsplit=9)", "find('ab')", "title()", "capitalize()"]]
VALUES += [f"[{value} is {test}, {value} is not {test}]" for value in ["u", "v", "''", "1", "true"] for test in ["number", "sequence", "iterable", "sameas true"]]
VALUES += [f"'a\\r\\n\\nb c-d\\n'|{use}" for use in ["indent", "indent(2, true)", "indent('> ', blank=true)", "title", "first", "last"]]
VALUES += ["'{} {{}} {}'.format('{}', v.b)", "'{1}{0}{a}'.format(1.0, none, a=2)", "[]|first is defined", "v|last", "v['items'].0", "none|lower",
           "1.0|replace('1', '2')", "'a' ~ none ~ 1.0 ~ -1 ~ u ~ v.b", "2 * 3 ~ 'a' + 'b' ~ (1 if v else 2)|string * 2", "[2 * 'a', [1] * 2, 'a' * -1]",
           "[-7 % 3, 7 % -3, -7 // 2, 7.5 // 2, 7.5 % 2, 2 ** 3, 2 ** -1]", "1 + 2 * 3 ** 2 % 4 * -2 - 12 / 2 // 4", "{'a' ~ 1: 'abcd'[1 * 1:7 % 4]}"]
VALUES += ["[2 * 1.5e-3, 1.5E+3 * 2, 2.0 * 1.0e20]", "[[1, 2]].0.1", "[-7|abs * 2, 9 - 7|abs, -7 is number, -'ab'.find('b')]", "['é🦙a'|first, 'a🦙é'|last, ''|last is defined]",
           "['éabab'.find('b', 0), 'éabab'.find('b', 3), 'a'.find('', 1), 'a'.find('', 2)]"]
PROGRAMS = ["{{ " + value + " }}" for value in VALUES] + [
    "{% for k, x in v|dictsort if k != 'b' %}{{ k }}{{ ',' if not loop.last }}{% endfor %}",
    "{% macro f(a, b=1) %}{{ a }}{{ b }}{% endmacro %}{{ f(**{'a': 2}) }}{{ f(3, **{'b': 4}) }}",
    "{% set y = 0 %}{% for i in [1, 2] %}{% if i == 1 %}{% set x = 5 %}{% endif %}{% set y = y + i %}{% set i = 9 %}{{ x is defined }}{{ y }}{% endfor %}",
    "{% macro f(a, b=' ' * a, c=', ',\n d = [a ~ b, a == 1]) %}{{ b }}{{ c }}{{ d }};{% endmacro %}{{ f(1) }}{{ f(2, u, d=none) }}",
    "{% generation %}a{% endgeneration %}",
    "{% set s = 'a' \"b\"\n  'c\\n' %}{{ s ~ 'd' 'e' }}{{ ['f' 'g', 'h'] }}",
    "{{ 'abc'.startswith(('z', 'a')) }}{{ 'abc'.endswith(('a', 'z')) }}{{ not v['keys'].startswith('<') }}{{ 'abc'[:2].endswith('b') and 1 }}",
]
cases = []
for source in TEMPLATES + PROGRAMS:
    variables = json.dumps({"messages": [{"content": CONTENT}]}) if "messages" in source else '{"v": %s}' % DATA if re.search(r"\bv\b", source) else "{}"
    cases.append({"source": source, "variables": variables, "want": _compile_jinja_template(source).render(json.loads(variables))})
with open("cases.json", "w") as f:
    f.write("[\n%s\n]\n" % ",\n".join(map(json.dumps, cases)))
