"""Twenty tasks whose answers are only in a tool's result. A tool gives it only for the right arguments."""

from dataclasses import dataclass
from typing import ClassVar

import pydantic


class Rivers(pydantic.BaseModel):
    QUESTION: ClassVar = "Name three rivers."

    rivers: list[str]


def _look_up(table, *words):
    said = " ".join(map(str, words)).lower()
    return next((value for key, value in table.items() if all(word in said for word in key.split())), "Not found.")


def get_weather(city: str) -> str:
    """Gets the current weather in a city."""
    return _look_up({"oslo": "17 degrees and foggy", "lima": '{"temperature_c": 29, "sky": "clear"}'}, city)


def get_stock_price(ticker: str) -> str:
    """Gets the latest price of a share, in dollars."""
    return _look_up({"qzx": "412.75", "blmp": '{"ticker": "BLMP", "price": 63.18}'}, ticker)


def track_order(order_id: str) -> str:
    """Tells where an order is."""
    return _look_up({"7731": "At the depot in Leipzig", "4058": "Delivered on Thursday"}, order_id)


def multiply(a: int, b: int) -> str:
    """Multiplies two whole numbers."""
    return str(a * b)


def convert_currency(amount: float, source: str, target: str) -> str:
    """Converts money from one currency to another. Currencies are codes such as USD."""
    rate = {("USD", "EUR"): 0.872, ("GBP", "JPY"): 3.17}.get((source.upper(), target.upper()))
    return f"{amount * rate:g} {target}" if rate else "Unknown currencies."


def find_phone_extension(department: str) -> str:
    """Finds a department's extension in the company's phone book."""
    return _look_up({"account": "Extension 5526", "legal": "Extension 8093"}, department)


def count_stock(product: str) -> str:
    """Counts how many units of a product the warehouse has."""
    return _look_up({"lamp": "238", "chair": '{"product": "chair", "units": 57}'}, product)


def get_flight_gate(flight: str) -> str:
    """Gets the gate from which a flight leaves."""
    return _look_up({"482": "Gate B47", "915": "Gate C12"}, flight)


def read_file(path: str) -> str:
    """Reads a text file."""
    return _look_up({"config.ini": "[server]\nport = 7419", "notes.txt": "The meeting is in the Juniper room."}, path)


def get_time(city: str) -> str:
    """Gets the local time in a city."""
    return _look_up({"tokyo": "9:41", "nairobi": "3:26"}, city)


TOOLS = [
    *(get_weather, get_stock_price, track_order, multiply, convert_currency),
    *(find_phone_extension, count_stock, get_flight_gate, read_file, get_time),
]


@dataclass(frozen=True)
class Task:
    question: str
    tool: object
    answer: str

    @property
    def tools(self):
        """The one that is needed and two others, with the needed one in each place by turns."""
        first = TOOLS.index(self.tool) - len(self.question) % 3
        return [TOOLS[(first + step) % len(TOOLS)] for step in range(3)]

    def is_right(self, text):
        return self.answer.lower() in text.lower().replace(",", "")


TASKS = [
    Task("What is the temperature in Oslo right now?", get_weather, "17"),
    Task("How warm is it in Lima today?", get_weather, "29"),
    Task("What is the share price of QZX?", get_stock_price, "412.75"),
    Task("How much does one share of BLMP cost?", get_stock_price, "63.18"),
    Task("Where is my order 7731?", track_order, "Leipzig"),
    Task("On which day did order 4058 arrive?", track_order, "Thursday"),
    Task("What is 4817 times 263?", multiply, "1266871"),
    Task("Multiply 9127 by 548.", multiply, "5001596"),
    Task("Convert 250 USD to EUR.", convert_currency, "218"),
    Task("How many JPY do I get for 200 GBP?", convert_currency, "634"),
    Task("What is the extension of the accounting department?", find_phone_extension, "5526"),
    Task("I need to call the legal department. Which extension is it?", find_phone_extension, "8093"),
    Task("How many lamps are in the warehouse?", count_stock, "238"),
    Task("Check how many chairs we have in stock.", count_stock, "57"),
    Task("Which gate does flight LH482 leave from?", get_flight_gate, "B47"),
    Task("Find the gate of flight BA915.", get_flight_gate, "C12"),
    Task("Which port is set in the file config.ini?", read_file, "7419"),
    Task("Read notes.txt and tell me which room the meeting is in.", read_file, "Juniper"),
    Task("What time is it in Tokyo?", get_time, "9:41"),
    Task("Tell me the local time in Nairobi.", get_time, "3:26"),
]
