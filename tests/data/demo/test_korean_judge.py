import unicodedata

import pytest
import tiny

from trueup.data.demo.korean_judge import well_formed


@pytest.mark.parametrize(
    ("answer", "score"),
    [
        ("잘 지내시길 바랄게요. 좋은 하루입니다!", 1),
        (unicodedata.normalize("NFD", "그러게요. 설렜겠어요."), 1),
        ("방법은 다음과 같습니다:\n1. 물을 마셔요.", 1),
        ("자주 전니다.", 0),
        ("밥를 먹어요.", 0),
        ("가으세요.", 0),
        ("적으로 느껴져요.", 0),
        ("사랑은 사랑은 어려워요.", 0),
        ("좋\ufffd요.", 0),
        ("좋아요. 그런데 저는", 0.5),
        ("좋아요. 좋아요.", 0.5),
        ("It is fine.", 0),
        ("", 0),
    ],
)
def test_the_share_of_well_formed_sentences(answer, score):
    assert well_formed([[tiny.user("안녕"), tiny.assistant(answer)]]) == [score]
