// Keeps the request form aimed at the selected model.

import { byId } from "./dom.js";
import { RequestForm } from "./form.js";
import { useDocument } from "./schema.js";

const ANY_BODY = { "text/plain": {}, "application/json": {}, "*/*": {} };

let form = null;
let builtFor = "";

export function aimAt({ name, version, schema }) {
  const path = `/console/predictions/${encodeURIComponent(name)}/${encodeURIComponent(version)}`;
  if (form?.path !== path) {
    form?.close();
    [form, builtFor] = [new RequestForm("POST", path, ["inference", "management"]), ""];
    byId("try").replaceChildren(form.node);
  }
  // A model has no types while it loads, as after a restart, and what was typed must outlast that.
  if (!schema || builtFor === JSON.stringify(schema) || (builtFor && !Object.keys(schema.takes).length)) return;
  builtFor = JSON.stringify(useDocument(schema));
  form.offer({ ...schema.takes, ...ANY_BODY, ...schema.takes }, schema.parameters);
}
