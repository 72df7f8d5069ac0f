"""Seeded generators, for requests larger than the written corpus. Every answer is computed."""

import json
import math
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

_PLACES = ("bakery", "school", "workshop", "farm", "library", "hotel", "market stall", "museum", "clinic")
_GOODS = ("candles", "notebooks", "towels", "mugs", "batteries", "lamps", "baskets", "maps", "brushes")
_PEOPLE = ("A student", "A nurse", "A carpenter", "A driver", "A teacher", "A gardener", "A musician")
_CITIES = ("Nairobi", "Osaka", "Lima", "Toronto", "Lyon", "Chengdu", "Perth", "Seville", "Cairo", "Pune")
# With no new text in this many draws, a generator has said all it can.
_GIVE_UP_AFTER = 100


def distinct(make: Callable[[Random], Any], seed: int) -> Iterator[Any]:
    rng = Random(seed)
    seen: set[str] = set()
    repeats = 0
    while repeats < _GIVE_UP_AFTER:
        record = make(rng)
        repeats = repeats + 1 if repr(record) in seen else 0
        if not repeats:
            seen.add(repr(record))
            yield record


def _stock(rng: Random) -> tuple[str, str, int]:
    boxes, each, price, broken = (
        rng.randint(3, 24),
        rng.randint(6, 48),
        rng.randint(2, 19),
        rng.randint(2, 15),
    )
    goods, good = rng.choice(_GOODS), boxes * each - broken
    return (
        f"A {rng.choice(_PLACES)} orders {boxes} boxes of {each} {goods}. It discards {broken} that arrive "
        f"damaged and sells the rest for ${price} each. How many dollars does it take in?",
        f"The order has {boxes} * {each} = {boxes * each} {goods}. Without the damaged ones there are "
        f"{boxes * each} - {broken} = {good}. They sell for {good} * {price} = {good * price} dollars.",
        good * price,
    )


def _savings(rng: Random) -> tuple[str, str, int]:
    start, spent, saved, weeks = (rng.randint(*span) for span in ((20, 400), (30, 200), (15, 90), (3, 30)))
    return (
        f"{rng.choice(_PEOPLE)} has ${start}, earns ${spent + saved} a week and spends ${spent} of it. "
        f"How many weeks will it take to have ${start + saved * weeks}?",
        f"The amount still needed is {start + saved * weeks} - {start} = {saved * weeks}. Each week adds "
        f"{spent + saved} - {spent} = {saved}, so it takes {saved * weeks} / {saved} = {weeks} weeks.",
        weeks,
    )


def _discount(rng: Random) -> tuple[str, str, int]:
    price, percent, fee = 20 * rng.randint(2, 60), 5 * rng.randint(1, 12), rng.randint(3, 25)
    off = price * percent // 100
    return (
        f"An order of {rng.choice(_GOODS)} is listed at {price} euros. After a {percent}% discount and a "
        f"delivery fee of {fee} euros, what is the final price?",
        f"{percent}% of {price} is {off}, which brings the price down to {price - off}. "
        f"Adding delivery gives {price - off} + {fee} = {price - off + fee}.",
        price - off + fee,
    )


def _journey(rng: Random) -> tuple[str, str, int]:
    slow, fast, hours = rng.randint(30, 70), rng.randint(71, 130), rng.randint(2, 9)
    gap = (slow + fast) * hours
    return (
        f"Two trains start {gap} km apart and head toward each other at {slow} km/h and {fast} km/h. "
        "How far has the faster one gone when they meet?",
        f"The gap closes at {slow} + {fast} = {slow + fast} km/h, so they meet after {gap} ÷ {slow + fast} = "
        f"{hours} hours. By then the faster train has covered {fast} × {hours} = {fast * hours} km.",
        fast * hours,
    )


def _equation(rng: Random) -> tuple[str, str, int]:
    root, right, more, shift = rng.randint(-20, 40), rng.randint(2, 9), rng.randint(2, 9), rng.randint(1, 15)
    left = right + more
    constant = more * root + left * shift
    return (
        f"Solve for $x$: ${left}(x + {shift}) = {right}x {'-' if constant < 0 else '+'} {abs(constant)}$.",
        f"The left side expands to ${left}x + {left * shift}$. Collecting terms, ${more}x = {more * root}$, "
        f"so $x = {root}$. As a check, both sides equal ${left * (root + shift)}$.",
        root,
    )


def _committee(rng: Random) -> tuple[str, str, int]:
    adults, children, first, second = (rng.randint(*span) for span in ((5, 14), (5, 14), (2, 4), (2, 4)))
    ways, more = math.comb(adults, first), math.comb(children, second)
    return (
        f"In how many ways can a team of {first} adults and {second} children be chosen from "
        f"{adults} adults and {children} children?",
        f"Order does not matter. There are $\\binom{{{adults}}}{{{first}}} = {ways}$ choices of adults and "
        f"$\\binom{{{children}}}{{{second}}} = {more}$ of children, "
        f"and ${ways} \\cdot {more} = {ways * more}$.",
        ways * more,
    )


def _divisor(rng: Random) -> tuple[str, str, int]:
    factor = rng.randint(2, 40)
    small, large = sorted(factor * number for number in rng.sample(range(3, 90), 2))
    question, steps = f"求{large}和{small}的最大公约数。", []
    while small:
        steps.append(f"{large} = {large // small} × {small} + {large % small}")
        large, small = small, large % small
    return question, "用辗转相除法：\n" + "\n".join(steps) + f"\n余数为0，所以最大公约数是{large}。", large


def maths_problem(rng: Random) -> Any:
    kind = rng.choice((_stock, _savings, _discount, _journey, _equation, _committee, _divisor))
    question, working, answer = kind(rng)
    reply = {"role": "assistant", "reasoning_content": working, "content": f"$\\boxed{{{answer}}}$"}
    return rng.choice(
        (
            f"Question: {question}\nAnswer: {working}\nThe answer is {answer}.",
            f"{question}\n\n{working}",
            {"question": question, "answer": f"{working}\n\n**Answer: {answer}**"},
            {"messages": [{"role": "user", "content": question}, reply]},
        )
    )


def tool_chat(rng: Random) -> Any:
    origin, city = rng.sample(_CITIES, 2)
    goods, wanted, held = rng.choice(_GOODS), rng.randint(5, 300), rng.randint(0, 400)
    date = f"2025-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"
    fares: list[dict[str, Any]] = [
        {"departs": f"{hour:02}:{rng.randrange(0, 60, 5):02}", "usd": rng.randint(180, 1400)} for hour in (7, 13, 21)
    ]
    best = min(fares, key=lambda fare: fare["usd"])
    low, spread = rng.randint(2, 22), rng.randint(4, 12)
    tasks: tuple[tuple[str, str, str, dict[str, Any], Any, str], ...] = (
        (
            f"Can the {city} warehouse cover an order for {wanted} {goods}?",
            f"I need the current stock of {goods} there, then I can compare it with {wanted}.",
            "check_stock",
            {"product": goods, "warehouse": city},
            {"available": held, "reserved": rng.randint(0, 50)},
            f"Yes. It has {held} available, which leaves {held - wanted}."
            if held >= wanted
            else f"Not quite. It has {held} available, so you would be {wanted - held} short.",
        ),
        (
            f"Find me the cheapest flight from {origin} to {city} on {date}.",
            "The route and the date are both given, so I can search right away and pick the lowest fare.",
            "search_flights",
            {"origin": origin, "destination": city, "date": date},
            fares,
            f"The cheapest of the three leaves at {best['departs']} and costs ${best['usd']}.",
        ),
        (
            f"¿Qué temperatura hará en {city} el {date}?",
            "The user asks in Spanish about the temperature. I'll look it up and answer in Spanish.",
            "get_weather",
            {"city": city, "date": date},
            {"min_c": low, "max_c": low + spread},
            f"Se espera una mínima de {low} °C y una máxima de {low + spread} °C.",
        ),
    )
    question, thought, name, arguments, result, answer = rng.choice(tasks)
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in arguments}}
    tool = {"name": name, "description": name.replace("_", " ").capitalize() + ".", "parameters": schema}
    return {
        "tools": [{"type": "function", "function": tool}],
        "messages": [
            {"role": "user", "content": question},
            {
                "role": "assistant",
                "reasoning": thought,
                "tool_calls": [{"name": name, "arguments": arguments}],
            },
            {"role": "tool", "content": json.dumps(result)},
            {"role": "assistant", "content": answer},
        ],
    }


def json_order(rng: Random) -> str:
    lines = [(goods, rng.randint(1, 40), rng.randint(99, 4999)) for goods in rng.sample(_GOODS, rng.randint(1, 3))]
    order = {
        "order_id": f"{rng.getrandbits(32):08x}",
        "customer": {"type": rng.choice(_PLACES), "city": rng.choice(_CITIES)},
        "items": [{"name": goods, "quantity": count, "unit_price": cents / 100} for goods, count, cents in lines],
        "total": sum(count * cents for _, count, cents in lines) / 100,
        "paid": rng.random() < 0.7,
    }
    return json.dumps(order, indent=rng.choice((None, 2)))
