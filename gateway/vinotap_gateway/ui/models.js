// The model in the header, which every view follows: the choice among those that generate, its state and its abilities.
import { call } from "./api.js";
import { byId, setText, sleep } from "./dom.js";
import { dotted, rounded } from "./format.js";
import { remembered } from "./storage.js";

const STATES = { absent: "not loaded", draining: "unloading" };
const DWELL_MS = 600; // so that stepping through the list does not load every model on the way

const selector = byId("models");
const changes = new EventTarget();
let [known, health, mayAsk, askedFor] = [[], {}, false, null];

// What the chosen model takes. Null until that is known.
export let abilities = null;

export const stateName = (state) => STATES[state] ?? state;
export const modelNames = () => known.map(({ name }) => name);
export const chosenModel = () => selector.value || remembered.get("model", "");
export const onModelChange = (listener) => selector.addEventListener("change", listener);
export const onAbilities = (listener) => changes.addEventListener("abilities", listener);

const chosen = () => known[selector.selectedIndex];
export const isLoading = () => ["absent", "loading"].includes(chosen()?.state);

function describe() {
  const { name, state, detail } = chosen() ?? {};
  const inputs = abilities && ["text", abilities.vision && "images", "PDFs", abilities.audio && "voice notes"];
  const facts = dotted(
    known.length === 1 && [name, health.device].filter(Boolean).join(" on "),
    health.models && [stateName(state), detail].filter(Boolean).join(": "),
    inputs && `takes ${inputs.filter(Boolean).join(", ")}`,
    abilities?.thinking && "thinks",
    abilities?.context && `${rounded(abilities.context)} tokens`,
  );
  setText(byId("model"), facts);
}

function setAbilities(value) {
  abilities = value;
  describe();
  changes.dispatchEvent(new Event("abilities"));
}

// Asking loads a model that was never loaded. A failure is not asked about again until something has changed.
async function learnAbilities() {
  const model = chosenModel();
  const situation = JSON.stringify([model, chosen()?.state, mayAsk, health.models?.map(({ task }) => task)]);
  if (situation === askedFor) return;
  askedFor = situation;
  if (isLoading()) await sleep(DWELL_MS);
  if (situation !== askedFor || !mayAsk || chosen()?.state === "failed") return;
  try {
    const props = await call(`props?model=${encodeURIComponent(model)}`);
    const { data } = await call("v1/models");
    if (model !== chosenModel()) return;
    const owns = (name, id) => `${id}:`.startsWith(`${name}:`);
    const longer = modelNames().filter((name) => name.length > model.length);
    const ids = data.map(({ id }) => id).filter((id) => owns(model, id) && !longer.some((name) => owns(name, id)));
    setAbilities({
      ...props.modalities,
      thinking: props.chat_template_caps.supports_thinking,
      context: props.default_generation_settings.n_ctx,
      variants: ids.map((id) => id.slice(model.length)),
    });
  } catch (error) {
    if (!error.status && situation === askedFor) askedFor = null; // the connection broke, so try again
  }
}

export function updateModels(latest, isReady) {
  [health, mayAsk] = [latest, isReady];
  known = (health.models ?? known).filter(({ task }) => !task || task === "generate");
  const [names, before] = [modelNames(), chosenModel()];
  // Replacing the options would close the list under someone who is choosing.
  if (JSON.stringify(names) !== JSON.stringify([...selector.options].map(({ value }) => value))) {
    selector.replaceChildren(...names.map((name) => new Option(name, name, false, name === before)));
  }
  known.forEach(({ name, state }, index) => {
    setText(selector.options[index], state === "ready" ? name : `${name} (${stateName(state)})`);
  });
  selector.hidden = names.length < 2;
  if (chosenModel() !== before) setAbilities(null);
  describe();
  learnAbilities();
}

onModelChange(() => {
  remembered.set("model", selector.value);
  setAbilities(null);
  learnAbilities();
});
