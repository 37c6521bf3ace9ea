// Sends the photos that the user picks or drops on the page.
import { getElement } from "./dom.js";
import { showMessage } from "./messages.js";
import { openPhoto } from "./photo_list.js";
import { postRequest } from "./session.js";

async function uploadPhotos(files) {
  const sortedFiles = [...files].sort((first, second) => first.name.localeCompare(second.name, "en", { numeric: true }));
  const errors = [];
  let firstPhotoId;
  for (const [index, file] of sortedFiles.entries()) {
    showMessage(`Opening photo ${index + 1} of ${sortedFiles.length}…`);
    const reply = await postRequest(`upload_photo?${new URLSearchParams({ name: file.name })}`, file);
    if (reply.error) errors.push(reply.error);
    firstPhotoId ??= reply.photo_id;
  }
  if (firstPhotoId !== undefined) await openPhoto(firstPhotoId);
  if (errors.length) showMessage(`${errors.length} not opened. ${errors[0]}`, true);
}

getElement("open-photos").onclick = () => getElement("photo-files").click();
getElement("photo-files").onchange = ({ target }) => {
  uploadPhotos(target.files);
  target.value = "";
};
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length || event.target.type === "file") return;
  event.preventDefault();
  uploadPhotos(event.dataTransfer.files);
});
