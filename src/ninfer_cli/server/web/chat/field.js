// What the boxes for a new message and for an edited one have in common.

export function fitHeight(field) {
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight}px`;
}

export function sendOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    const onScreenKeyboard = matchMedia("(hover: none)").matches; // It has no Shift+Enter.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || onScreenKeyboard) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
}
