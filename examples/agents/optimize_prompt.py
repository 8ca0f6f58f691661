"""Search for a better prompt. One small local model answers, criticises and rewrites."""

from sums_agent import MODEL, PROMPT, TRAIN, VAL, agent

from rlfuse.agents import APO, LLM, Trainer


def search():
    writer = LLM(model=MODEL, sampling_parameters={"max_tokens": 40})
    apo = APO(
        gradient_model=writer,
        apply_edit_model=writer,
        gradient_batch_size=2,
        val_batch_size=8,
        beam_width=2,
        branch_factor=2,
        beam_rounds=1,
    )
    solver = LLM(model=MODEL, sampling_parameters={"max_tokens": 12, "temperature": 0})
    resources = {"main_llm": solver, "prompt": PROMPT}
    Trainer(algorithm=apo, concurrency=16, initial_resources=resources).fit(agent, TRAIN, VAL)
    return apo


if __name__ == "__main__":
    apo = search()
    for candidate in apo.history:
        print(candidate)
    print("best:", apo.get_best_prompt().template)
