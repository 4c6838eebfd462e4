// A flow can be larger than its frame.
const current = document.querySelector(".flow .current");
if (current) {
  const frame = current.closest(".flow");
  const { x, y, width, height } = current.getBBox();
  frame.scrollTo(x + (width - frame.clientWidth) / 2, y + (height - frame.clientHeight) / 2);
}
