// The model selector in the header, which every view follows. It offers the models that generate, or may turn out
// to, and is hidden while there is only one.
import { byId, remembered } from "./dom.js";

const selector = byId("models");
let known = [];
let caption = "";

export const modelNames = () => known.map(({ name }) => name);
export const chosenModel = () => selector.value || remembered.get("model", "");
export const onModelChange = (listener) => selector.addEventListener("change", listener);

function showState() {
  byId("model").textContent = known.length > 1 ? known[selector.selectedIndex].state : caption;
}

export function updateModels({ models = known, model, device }) {
  known = models.filter(({ task }) => !task || task === "generate");
  caption = [model && (known[0]?.name ?? model), device].filter(Boolean).join(" on ");
  const [names, chosen] = [modelNames(), chosenModel()];
  // Replacing the options would close the list under someone who is choosing.
  if (JSON.stringify(names) !== JSON.stringify([...selector.options].map(({ value }) => value))) {
    selector.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  }
  selector.hidden = names.length < 2;
  showState();
}

onModelChange(() => {
  remembered.set("model", selector.value);
  showState();
});
