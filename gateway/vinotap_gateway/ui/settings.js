// The chat's sampling settings, which the browser keeps for all conversations. A system prompt belongs to one.
import { byId } from "./dom.js";
import { abilities, chosenModel, onAbilities } from "./models.js";
import { remembered } from "./storage.js";

const [form, systemPrompt] = ["settings", "system-prompt"].map(byId);
const inputs = [...form.elements].filter(({ name }) => name);

const read = (input) => ({ checkbox: input.checked, number: input.value && input.valueAsNumber })[input.type] ?? input.value;

function fill() {
  form.suffix.replaceChildren(...(abilities?.variants ?? [""]).map((suffix) => new Option(suffix || "plain", suffix)));
  const saved = remembered.get("settings", {});
  for (const input of inputs.filter(({ name }) => name in saved)) {
    input[input.type === "checkbox" ? "checked" : "value"] = saved[input.name];
  }
  form.suffix.selectedIndex = Math.max(form.suffix.selectedIndex, 0);
  form.enable_thinking.disabled = !abilities?.thinking;
  form.enable_thinking.checked &&= Boolean(abilities?.thinking);
}

export function chosenSettings() {
  const values = inputs.map((input) => [input.name, read(input)]).filter(([, value]) => value !== "");
  const { suffix = "", ...options } = Object.fromEntries(values);
  return { ...options, model: chosenModel() + suffix };
}

export function showSettings(conversation) {
  systemPrompt.value = conversation.systemPrompt;
  systemPrompt.oninput = () => conversation.setDraft({ system: systemPrompt.value.trim() && systemPrompt.value });
  byId("settings-dialog").showModal();
}

// One field at a time, so that another tab's changes stay.
form.oninput = ({ target }) =>
  target.name && remembered.set("settings", { ...remembered.get("settings", {}), [target.name]: read(target) });
addEventListener("storage", ({ key }) => key === "vinotap.settings" && fill());
onAbilities(fill);
fill();
