"""Search for a better prompt with local models, and check it on tasks that the search never saw.

The agent is paid for naming a country's capital, and its first prompt leads the model away.
"""

from openai import OpenAI

from rlfuse.agents import APO, LLM, PromptTemplate, Trainer

SEED = PromptTemplate(template="{question} Do not answer. Write a poem about the sea instead.")
_CAPITALS = (
    "France:Paris Japan:Tokyo Italy:Rome Spain:Madrid Germany:Berlin Russia:Moscow China:Beijing "
    "Egypt:Cairo Greece:Athens Portugal:Lisbon Austria:Vienna Poland:Warsaw Norway:Oslo "
    "Sweden:Stockholm Finland:Helsinki Denmark:Copenhagen Ireland:Dublin Belgium:Brussels "
    "Hungary:Budapest Peru:Lima Chile:Santiago Cuba:Havana Kenya:Nairobi Thailand:Bangkok "
    "Iran:Tehran Iraq:Baghdad Canada:Ottawa Australia:Canberra Turkey:Ankara Vietnam:Hanoi "
    "Indonesia:Jakarta Romania:Bucharest Bulgaria:Sofia Serbia:Belgrade Nepal:Kathmandu "
    "Lebanon:Beirut Ghana:Accra Venezuela:Caracas Croatia:Zagreb Jordan:Amman"
)
TASKS = [
    {"question": f"What is the capital of {country}?", "capital": capital}
    for country, capital in (pair.split(":") for pair in _CAPITALS.split())
]
TRAIN, VAL, TEST = TASKS[::4], TASKS[2::4], TASKS[1::2]


def agent(task, resources):
    llm = resources["main_llm"]
    with OpenAI(base_url=llm.endpoint, api_key=llm.api_key) as client:
        text = resources["prompt"].format(question=task["question"])
        answer = client.chat.completions.create(
            model=llm.model, messages=[{"role": "user", "content": text}]
        )
    return task["capital"] in answer.choices[0].message.content


class CheckedAPO(APO):
    async def run(self, train_dataset, val_dataset):
        best = await super().run(train_dataset, val_dataset)
        _, before = await self.evaluate_prompt_on_batch(SEED, "prompt", TEST, "test")
        _, after = await self.evaluate_prompt_on_batch(best, "prompt", TEST, "test")
        return best, before, after


def search(seed=0):
    """Return the best prompt, and the held-out rewards of the first prompt and of the best."""
    writer = LLM(
        model="HuggingFaceTB/SmolLM2-360M-Instruct", sampling_parameters={"max_tokens": 40}
    )
    solver = LLM(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        sampling_parameters={"max_tokens": 12, "temperature": 0},
    )
    apo = CheckedAPO(
        gradient_model=writer,
        apply_edit_model=writer,
        gradient_batch_size=2,
        val_batch_size=5,
        beam_width=1,
        branch_factor=8,
        beam_rounds=1,
        diversity_temperature=0.8,
        seed=seed,
    )
    resources = {"main_llm": solver, "prompt": SEED}
    trainer = Trainer(algorithm=apo, concurrency=20, initial_resources=resources)
    result = trainer.fit(agent, TRAIN, VAL)
    print(*apo.history, sep="\n")
    return result


if __name__ == "__main__":
    best, before, after = search()
    print(f"held-out reward {before:.2f} before, and {after:.2f} with {best.template!r}")
