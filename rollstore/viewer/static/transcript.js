// A scrolling transcript. It holds some consecutive pages of blocks, and fetches more as the reader nears an end.

import { ask } from "./api.js";
import { BlockView } from "./blocks.js";
import { counted, element } from "./parts.js";

const SCROLLING = ["ArrowDown", "PageDown", " ", "End"];
const TOP = { block: 0, piece: 0, share: null };

export class Transcript {
  total = 0;
  matches = 0;
  #start = 0;
  #views = [];
  #place = null;
  #last = Promise.resolve();
  #list = element("div");
  #earlier = element("button", { className: "more", hidden: true, onclick: () => this.#extend(-1) });
  #later = element("button", { className: "more", hidden: true, onclick: () => this.#extend(1) });
  box = element(
    "div",
    { className: "transcript", tabIndex: 0, role: "document" },
    this.#earlier,
    this.#list,
    this.#later,
  );

  // source: the parameters that name the transcript. onMove gets the place whenever it has scrolled.
  constructor(source, signal, onMove = () => {}) {
    Object.assign(this, { source, signal });
    this.box.dataset.reading = "";
    this.box.onscroll = () => {
      if (signal.aborted || !this.box.clientHeight) return;
      this.#place = this.#placeNow();
      onMove(this.#place);
    };
    this.box.onkeydown = (event) => {
      // The box's lower end may lie outside the window, and then its last lines could never be reached.
      if (SCROLLING.includes(event.key) && event.target === this.box) this.box.scrollIntoView({ block: "nearest" });
      if (event.key !== "Home" && event.key !== "End") return;
      event.preventDefault();
      this.go(event.key === "Home" ? TOP : { block: this.total - 1, piece: 0, share: Infinity });
    };
    const near = (entries) => {
      for (const entry of entries) if (entry.isIntersecting) entry.target.click();
    };
    this.nearing = new IntersectionObserver(near, { root: this.box, rootMargin: "800px" });
    let width = 0;
    const sizing = new ResizeObserver(() => {
      if (width && width !== this.box.clientWidth && this.#place) this.#scrollTo(this.#place); // The lines break anew.
      width = this.box.clientWidth;
    });
    sizing.observe(this.box);
    for (const observer of [sizing, this.nearing]) signal.addEventListener("abort", () => observer.disconnect());
  }

  // Changes happen one after another, so that none works on pages that another has replaced.
  #inTurn(change) {
    const done = this.#last.then(change);
    this.#last = done.catch(() => {});
    return done;
  }

  #view = (block) => this.#views[block - this.#start];

  // Adds the page that has a block, in place of the others unless it adjoins them.
  async load(block, isFresh = false) {
    const page = await ask("transcript", { ...this.source, block }, null, this.signal);
    const views = page.blocks.map(
      (each, at) => new BlockView(each, { ...this.source, block: page.start + at }, this.signal),
    );
    const elements = views.map((view) => view.element);
    const anchor = this.#views[0]?.element;
    const before = anchor?.getBoundingClientRect().top;
    if (!isFresh && page.start === this.#start + this.#views.length) {
      this.#views.push(...views);
      this.#list.append(...elements);
    } else if (!isFresh && page.start + views.length === this.#start) {
      [this.#start, this.#views] = [page.start, [...views, ...this.#views]];
      this.#list.prepend(...elements);
    } else {
      [this.#start, this.#views] = [page.start, views];
      this.#list.replaceChildren(...elements);
    }
    Object.assign(this, { total: page.total, matches: page.matches, isRollout: page.isRollout });
    this.#offer(this.#earlier, this.#start, "earlier");
    this.#offer(this.#later, this.total - this.#start - this.#views.length, "later");
    if (anchor?.isConnected) this.box.scrollTop += anchor.getBoundingClientRect().top - before;
  }

  #offer(button, count, which) {
    Object.assign(button, { hidden: count <= 0, textContent: `Show more: ${counted(count)} ${which} parts` });
    this.nearing.unobserve(button); // If it is still near, the observer then says so again.
    this.nearing.observe(button);
  }

  #extend(direction) {
    const [start, count] = [this.#start, this.#views.length];
    const block = direction < 0 ? start - 1 : start + count;
    const isDue = () => start === this.#start && count === this.#views.length && block >= 0 && block < this.total;
    return this.#inTurn(() => isDue() && this.load(block));
  }

  // The block and the piece of text at the top of the box, and the share of that piece which lies above.
  #placeNow() {
    if (!this.#start && !this.box.scrollTop) return null;
    const { top } = this.box.getBoundingClientRect();
    let [low, high] = [0, this.#views.length - 1];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.#views[middle].element.getBoundingClientRect().bottom > top) high = middle;
      else low = middle + 1;
    }
    const piece = this.#views[low].pieceAt(top);
    const bounds = this.#views[low].anchor(piece).getBoundingClientRect();
    return { block: this.#start + low, piece, share: (top - bounds.top) / (bounds.height || 1) };
  }

  // Returns whether there was enough below the place to bring it to the top.
  #scrollTo({ block, piece, share }) {
    const bounds = this.#view(block)?.anchor(piece).getBoundingClientRect();
    if (!bounds) return true;
    const below = bounds.top + share * bounds.height - this.box.getBoundingClientRect().top;
    const wanted = share === null ? 0 : Math.min(this.box.scrollTop + below, this.box.scrollHeight);
    this.box.scrollTop = Math.round(wanted);
    return this.box.scrollTop > wanted - 2;
  }

  // Loads a piece of a block, and the page after it, so that there is room to scroll to it.
  async #fetch({ block, piece }, isFresh) {
    if (isFresh || !this.#view(block)) await this.load(block, isFresh);
    const stop = this.#start + this.#views.length;
    if (stop < this.total && stop - block < 50) await this.load(stop);
    await this.#view(block)?.show(piece);
  }

  async #go(wanted, isFresh = false) {
    const place = { ...wanted, block: Math.max(Math.min(wanted.block, this.total - 1), 0) };
    await this.#fetch(place, isFresh);
    if (this.#scrollTo(place) || !place.piece) return;
    await this.#view(place.block).show(place.piece + 1);
    this.#scrollTo(place);
  }

  go(place) {
    return this.#inTurn(() => this.#go(place ?? TOP));
  }

  // Highlights other words, or none, and stays in its place.
  search(search) {
    return this.#inTurn(() => {
      if (search === this.source.search) return null;
      this.source = { ...this.source, search };
      return this.#go(this.#placeNow() ?? TOP, true);
    });
  }

  // Brings a match to the middle of the box.
  goToMatch(match) {
    return this.#inTurn(async () => {
      await this.#fetch(await ask("transcript/match", { ...this.source, match }, null, this.signal));
      const mark = this.markMatch(match);
      const { top, height } = this.box.getBoundingClientRect();
      this.box.scrollTop += mark.getBoundingClientRect().top - top - height / 3;
      mark.scrollIntoView({ block: "nearest" });
    });
  }

  markMatch(match) {
    for (const mark of this.box.querySelectorAll("mark.current")) mark.classList.remove("current");
    const marks = this.box.querySelectorAll(`mark[data-match="${match}"]`);
    for (const mark of marks) mark.classList.add("current");
    return marks[0];
  }
}
