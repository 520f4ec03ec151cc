import itertools

import pytest

from tests.guides.writer import passes_check

SUMS = r"""
root ::= (sum "=" gap item "\n")+
sum ::= item ([-+] item)*
item ::= [a-z] [a-z0-9]* gap | digits | "(" gap sum ")" gap
digits ::= [0-9]+ gap  # may take the line end too
gap ::= [ \n]*
"""
LISTS = r"""
root ::= "[" gap (item ("," gap item)*)? "]" gap
item ::= root | "\"" ([^"\\] | "\\" ["\\n])* "\"" gap
gap ::= ([ \n] gap)?
"""


@pytest.mark.parametrize(
    ("grammar", "right", "wrong"),
    [
        (SUMS, ["a1 +(2\n)= 3\n", "1=1 \n\n2=b\n"], ["1=1", "1=\n", "(1=1\n"]),
        (LISTS, ['[ "a\\"é", [[]\n] ]', "[]"], ['["a"', '["\\a"]', '["a",]']),
        ('root ::= "<" ([^<>]+ | root)* ">"', ["<a b<c>d>", "<>"], ["<a<b>", "a"]),
        ('root ::= "(" root ")" | [^()]* "."', ["((a.b.))", "."], ["(a)", "a"]),
        ('root ::= start 1st a-b a_b\nstart ::= "s"\n1st ::= "1"\na-b ::= "-"\na_b ::= "_"', ["s1-_"], ["s1--"]),
        (r'root ::= [a&&b~~] [+--/] [\[\]^-] "\[\x41/\t"', ["&,^[A/\t", "b/-[A/\t"], ["c,^[A/\t", "a.^[A/\t"]),
        ('root ::= ("a"+)? ("b"?)+ "c"', ["aabbc", "c"], ["bac"]),
        ('root ::= "a"{2,} "b"{0,1} "c"{2} | ', ["aaabcc", "aacc", ""], ["acc", "aabbcc", "aac"]),
        ('root ::= "a"  # one\n  # or\n  | "b" |\n "c"\n|"#|"', ["a", "b", "c", "#|"], ["", "ab"]),
        (r'root ::= [a-c\-] [x\-z] [\x2d0\x5e] [\x5e] "\-"', ["---^-", "bz^^-"], ["ay0^-", "a--a-"]),
        ('root ::= "a"{2}? "b"{0} "c" + * [] [z-ay]', ["y", "aaccy"], ["ay", "by", "z"]),
        (r'root ::= [^\uD800-\uDFFFa] "\U0001F98A"', ["b🦊"], ["a🦊"]),
        ('root ::= "(" [^<]* root? "." ")"', ["(a.)", "(a.).)", "((.).)"], ["(a)"]),
        ('root ::= short root? "bd" | long root\nshort ::= "a"\nlong ::= "abc"', ["abd", "abcabd"], ["abc"]),
    ],
)
async def test_a_grammar_means_what_it_does_to_llama_cpp(writer, grammar, right, wrong):
    compiled = await writer.compile(grammar=grammar)
    assert [text for text in right + wrong if writer.accepts(compiled, text)] == right


async def test_a_repetition_leaves_what_the_next_part_needs(writer):
    compiled = await writer.compile(grammar='root ::= "(" root ")" | word "a" "b"?\nword ::= [ab]*')
    for size in range(1, 6):
        for word in map("".join, itertools.product("ab", repeat=size)):
            assert passes_check(compiled, f"({word})") == word.endswith(("a", "ab"))


@pytest.mark.parametrize("grammar", [SUMS, LISTS])
async def test_a_recursive_grammar_finishes_within_the_budget(writer, grammar):
    compiled = await writer.compile(grammar=grammar, finish_within_budget=True)
    assert all(writer.write(compiled, budget=16, seed=seed).ended for seed in range(5))
