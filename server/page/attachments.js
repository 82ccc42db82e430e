// Reads the files that are pasted, dropped or attached.

import { button, tree } from "./dom.js";

const SERVER_READS = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MAX_SIDE = 2048, MAX_BYTES = 2 ** 20;

export const isImage = (file) => file.type.startsWith("image/") && file.type !== "image/svg+xml";

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

/** A data URL. A large image is reduced, since it is stored, and sent again with every message. */
export async function readImage(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error("the browser cannot read it as an image");
  });
  try {
    const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
    if (scale === 1 && file.size <= MAX_BYTES && SERVER_READS.includes(file.type)) return await dataUrl(file);
    const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
    const canvas = new OffscreenCanvas(width, height), context = canvas.getContext("2d");
    Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
    context.fillRect(0, 0, width, height);
    context.drawImage(bitmap, 0, 0, width, height);
    return await dataUrl(await canvas.convertToBlob({ type: "image/jpeg", quality: 0.9 }));
  } finally {
    bitmap.close();
  }
}

/** The file's name, and its text in a fence that the text cannot close. */
export async function readText(file) {
  if (file.size > MAX_BYTES) throw new Error("a file that is not an image may have at most 1 MiB");
  const text = (await file.text()).replace(/\r\n?/g, "\n"); // as the message box will hold it
  if (/[\0\ufffd]/.test(text)) throw new Error("it is neither an image nor UTF-8 text");
  const fence = "`".repeat((text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length + 1), 3));
  return `${file.name}\n${fence}\n${text}${text.endsWith("\n") ? "" : "\n"}${fence}\n`;
}

export function thumbnails(images, canRemove) {
  return images.map((src, index) => tree("span", {}, [
    tree("img", { src, alt: `Image ${index + 1}` }),
    canRemove && button(`Remove image ${index + 1}`, "removeImage", { icon: "close", index }),
  ]));
}
