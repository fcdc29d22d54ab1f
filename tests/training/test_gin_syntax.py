from t2r.training.gin_syntax import diff_configs, merge_missing_bindings


def test_diff_configs_lists_changed_added_and_removed_bindings():
    old_config = "f.a = 1\nf.b = @g()\nscope/f.c = 3"
    new_config = "f.a = 1\nf.b = @g\nSTEPS = %OTHER"
    expected = ["STEPS: unset -> %OTHER", "f.b: @g() -> @g", "scope/f.c: 3 -> unset"]
    assert diff_configs(old_config, new_config) == expected


def test_merge_missing_bindings_keeps_existing_values():
    config = merge_missing_bindings("f.a = 1", "f.a = 2\nf.b = 3")
    assert diff_configs(config, "f.a = 1\nf.b = 3") == []
