// Questions that were sent and have no stored reply, as after a crash or a closed tab. Another tab may still get one.
import { messageOf } from "./conversation.js";
import { button, byId, element, setChildren } from "./dom.js";
import { bubbleOf } from "./transcript.js";

const cards = new WeakMap();

function cardOf(conversation, question, resend) {
  const discard = () => {
    conversation.settle((turnId) => turnId === question.turnId);
    byId("question").focus();
  };
  const edit = () => {
    conversation.addToDraft(question);
    discard();
  };
  const actions = [button("Send again", () => resend(question), "plain revise"), button("Edit", edit), button("Discard", discard)];
  const note = element("span", { className: "quiet" }, "No reply is stored yet.");
  return element("div", { className: "asked" }, bubbleOf(messageOf(question)), note, element("div", { className: "actions" }, ...actions));
}

export function drawUnanswered(conversation, resend) {
  const questions = conversation.unanswered;
  for (const one of questions) if (!cards.has(one)) cards.set(one, cardOf(conversation, one, resend));
  setChildren(byId("unanswered"), questions.map((one) => cards.get(one)));
}
