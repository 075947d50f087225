// How attached files are sent. The service knows a file by its content, so the type only chooses the field.

export const kindOf = ({ type }) => ({ image: "image", audio: "recording", video: "recording" })[type.split("/")[0]] ?? "document";

export const ofKind = (files, kind) => files.filter((file) => kindOf(file) === kind);

function asDataUri(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. It may have been moved or changed.`));
    reader.readAsDataURL(file.slice()); // without its type, whose parameters can hold a comma
  });
}

export async function fieldsOf(files, detail) {
  const each = (kind, shape) => Promise.all(ofKind(files, kind).map(async (file) => shape(await asDataUri(file), file)));
  return {
    images: await each("image", (data) => data),
    documents: await each("document", (data, { name }) => ({ file_data: data, filename: name, detail })),
    recordings: await each("recording", (data) => ({ data })),
  };
}

const previews = new WeakMap();

export function previewOf(file) {
  if (!previews.has(file)) previews.set(file, URL.createObjectURL(file));
  return previews.get(file);
}
