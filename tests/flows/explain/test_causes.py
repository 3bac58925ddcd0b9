import tensorprep as tp
from tests.helpers import PIXELS_ONLY, reasons


def test_a_setting_of_the_source_is_named_as_the_user_wrote_it(run, photos):
    def why(**settings):
        return reasons(run(tp.Pipeline(source={"path": photos} | settings, steps=PIXELS_ONLY)))

    why()
    assert why(bits=12) == ["bits: none -> 12"]
    assert why(bits=10) == ["bits: 12 -> 10"]
