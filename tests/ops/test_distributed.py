from support.launch import run_ranks


def test_sharded_vocabularies_and_data_parallel_scale_on_two_ranks(tmp_path):
    run_ranks("op_ranks", tmp_path)
