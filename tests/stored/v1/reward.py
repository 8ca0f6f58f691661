def digits(data_source, solution_str, ground_truth, extra_info):
    return sum(map(str.isdigit, solution_str)) / 6
