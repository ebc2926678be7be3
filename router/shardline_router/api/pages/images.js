// Reads, scales down, stores and draws the images of a chat.
// A turn has each as { id, name, note }. Its data: URL is kept apart, so that it is stored only once.
import { element } from "./markdown.js";

// Behind a proxy, several servers may share one origin.
export const STORE = `shardline:${new URL(".", location).pathname}`;
const PREFIX = `${STORE} image `;
const SERVER_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MIN_SIDE = 64; // Scaling down stops here, as little could be seen in less.
const urls = new Map(), unstored = new Set();

// Returns null for an image that was lost in a reload.
export function urlOf({ id }) {
  if (!urls.get(id)) urls.set(id, localStorage.getItem(PREFIX + id));
  return urls.get(id);
}

export function drawImage(image) {
  const src = urlOf(image), { name, note } = image;
  if (src) return element("img", { src, alt: name, title: name + note });
  return element("span", { className: "note" }, [`${name} did not fit in the browser's storage. The model no longer sees it.`]);
}

const dataUrl = (blob) => new Promise((resolve, reject) => {
  const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
  reader.readAsDataURL(blob);
});

// Returns a file as an image whose URL has at most `maxLength` characters. It stays as it is if it can.
export async function prepare(file, maxLength, maxPixels) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read.`);
  });
  const { width, height } = bitmap;
  let scale = Math.min(1, Math.sqrt(maxPixels / (width * height))), note = "";
  let url = scale === 1 && file.size < maxLength && SERVER_TYPES.includes(file.type) && (await dataUrl(file));
  try {
    while (!url || url.length > maxLength) {
      const canvas = new OffscreenCanvas(...[width, height].map((side) => Math.max(1, Math.floor(side * scale))));
      const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
      context.fillRect(0, 0, canvas.width, canvas.height); // A JPEG would show transparent pixels as black.
      context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
      url = await dataUrl(await canvas.convertToBlob({ type: "image/jpeg", quality: 0.9 }));
      note = `, as a JPEG of ${canvas.width} x ${canvas.height}`;
      if (url.length > maxLength && Math.max(canvas.width, canvas.height) <= MIN_SIDE)
        throw new Error(`This chat has no room for ${file.name}. Start a new one.`);
      scale *= 0.9 * Math.sqrt(Math.max(0, maxLength) / url.length);
    }
  } finally {
    bitmap.close();
  }
  const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
  urls.set(id, url);
  return { id, name: file.name, note };
}

function tryToStore(key, value) {
  try {
    localStorage.setItem(key, value);
    return true;
  } catch {
    return false;
  }
}

// Stores a chat's text and as many of its images as fit, and forgets all other images. Returns those
// that have just failed to fit. It throws if the text alone does not fit.
export function storeBeside(text, images) {
  const ids = new Set(images.map(({ id }) => id)), keys = Object.keys(localStorage), dropped = [];
  for (const id of urls.keys()) if (!ids.has(id)) urls.delete(id);
  for (const key of keys) if (key.startsWith(PREFIX) && !ids.has(key.slice(PREFIX.length))) localStorage.removeItem(key);
  const drop = (image) => {
    localStorage.removeItem(PREFIX + image.id);
    unstored.add(image.id);
    dropped.push(image);
  };
  const candidates = () => images.filter((image) => !unstored.has(image.id) && urlOf(image));
  // The images go first, so that they are there when another tab reads the text.
  for (const image of candidates())
    if (!keys.includes(PREFIX + image.id) && !tryToStore(PREFIX + image.id, urlOf(image))) drop(image);
  while (candidates().length) {
    if (tryToStore(STORE, text)) return dropped;
    drop(candidates()[0]);
  }
  localStorage.setItem(STORE, text);
  return dropped;
}
