from tests.sweep import sweep


def test_a_harmed_file_gives_the_right_data_or_an_error_that_verify_names(tmp_path):
    outcomes = sweep(tmp_path, limit=18)
    assert sum(outcomes.values()) == 18 and len(outcomes) > 1
