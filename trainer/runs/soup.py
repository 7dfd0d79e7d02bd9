"""Choosing a soup of ingredients by their scores, and showing it beside the best of them."""

from pathlib import Path

from ema.posthoc import CheckpointAverage, search
from trainer import console
from trainer.runs import judges
from trainer.runs.judges import Judge


def choose(
    every: CheckpointAverage, judge: Judge, output: Path, greedy: bool, keep_best: bool
) -> None:
    """Writes the greedy soup, or else `every`. With `keep_best`, an ingredient may beat that."""
    places = {str(path): place for place, path in enumerate(every.paths)}
    table: dict[str, search.Trial] = {}

    def score(name: str, average: CheckpointAverage) -> search.Trial:
        table[name] = trial = judge.score(name, average)
        console.say(f"{name}: {trial.score:.6g}")
        return trial

    def name_of(names: list[str]) -> str:
        numbers = " + ".join(str(ranked.index(name) + 1) for name in names)
        return f"soup of {numbers}" if len(names) > 1 else names[0]

    def score_soup(names: list[str]) -> search.Trial:
        return score(name_of(names), every.of([places[name] for name in names]))

    every.check()
    alone = {name: score(name, every.of([place])) for name, place in places.items()}
    ranked = search.ranked(alone, judge.direction)
    if greedy:
        chosen = name_of(search.greedy(alone, score_soup, judge.direction))
    else:
        score(chosen := f"soup of all {len(places)}", every)
        if keep_best:
            chosen = search.winner(table, judge.direction)
    shown = {f"{number}. {name}": alone[name] for number, name in enumerate(ranked, start=1)}
    shown |= {name: trial for name, trial in table.items() if name not in alone}
    marks = {f"1. {ranked[0]}": "<- best ingredient"}
    marks[f"1. {chosen}" if chosen in alone else chosen] = "<- selected"
    said = judge.deliver(table, chosen)
    console.say(judges.table_of(shown, judge, marks))
    console.say("\n".join([*said, _verdict(table, chosen, ranked[0], judge)]))
    console.say(f"Wrote {chosen if chosen in alone else f'the {chosen}'} to {output}")


def _verdict(table: dict[str, search.Trial], chosen: str, best: str, judge: Judge) -> str:
    if chosen == best:
        return f"No soup is better than the best ingredient, {best}."
    soup, alone = (f"{table[name].score:.6g}" for name in (chosen, best))
    verdict = f"The soup's {judge.metric} is {soup}, and that of its best ingredient is {alone}."
    if search.winner({name: table[name] for name in (chosen, best)}, judge.direction) == best:
        verdict += " The soup is worse; with --greedy it leaves out the ingredients that harm it."
    return verdict
