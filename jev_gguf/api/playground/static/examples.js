// The example image is drawn on a canvas, so the page neither bundles nor fetches an image.
function drawReceipt() {
  const canvas = Object.assign(document.createElement("canvas"), { width: 448, height: 448 });
  const context = canvas.getContext("2d");
  const drawText = (text, x, y, align, font = "22px monospace") => {
    Object.assign(context, { font, textAlign: align, fillStyle: "#222" });
    context.fillText(text, x, y);
  };
  context.fillStyle = "#b9a58c";
  context.fillRect(0, 0, 448, 448);
  context.fillStyle = "#fffefa";
  context.fillRect(64, 20, 320, 408);
  drawText("CORNER CAFE", 224, 78, "center", "bold 32px monospace");
  drawText("Receipt 0412", 224, 112, "center");
  const lines = [["Espresso", "2.80"], ["Croissant", "3.20"], ["Tomato soup", "6.50"], ["", "-----"], ["TOTAL", "12.50"]];
  lines.forEach(([item, price], i) => {
    drawText(item, 88, 180 + 36 * i, "left");
    drawText(price, 360, 180 + 36 * i, "right");
  });
  drawText("Paid by card", 224, 392, "center");
  const bytes = Uint8Array.from(atob(canvas.toDataURL().split(",")[1]), (character) => character.charCodeAt(0));
  return new File([bytes], "receipt.png", { type: "image/png" });
}

export const EXAMPLES = [
  {
    title: "Support ticket",
    state: "I was charged twice for my subscription this month. Please refund the second payment.",
    questions: [
      {
        id: "topic",
        type: "choice",
        instructions: "What is the ticket about?",
        options: [
          ["billing", "charges and refunds"],
          ["delivery", "late or lost parcels"],
          ["login", "passwords and access"],
        ],
      },
      { id: "wish", type: "choice", instructions: "What does the customer want?", options: ["an upgrade", "a refund"] },
    ],
  },
  {
    title: "Receipt image",
    state: "",
    drawImage: drawReceipt,
    questions: [
      { id: "kind", type: "choice", instructions: "What is this?", options: ["a letter", "a receipt", "a chart", "a map"] },
      { id: "payment", type: "choice", instructions: "How was it paid?", options: ["by card", "in cash"] },
    ],
  },
  {
    title: "Review",
    state: "The room was spotless and the staff were lovely. We will certainly come back.",
    questions: [
      { id: "mood", type: "score", instructions: "How does the guest feel?", options: ["unhappy", "neutral", "happy"] },
    ],
  },
  {
    title: "JSON record",
    state: '{"service": "checkout", "status": "down", "error": "database connection refused"}',
    isJson: true,
    questions: [{ id: "outage", type: "noul", instructions: "Is the service down?" }],
  },
];
