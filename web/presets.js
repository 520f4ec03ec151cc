// The examples. They are chosen for what the default model, of 360M parameters, can do well.

const CODE = `\`\`\`python
def summarize(orders):
    """Count the paid orders and add up their value."""
    count = 0
    total = 0.0
    for order in orders:
        if order["status"] != "paid":
            continue
        count += 1
        total += order["price"] * order["quantity"]
    return {"count": count, "total": round(total, 2)}
\`\`\``;

/** What the editor starts with, for each kind of constraint. */
export const CONSTRAINTS = {
  json: `{
  "type": "object",
  "properties": {
    "customer_name": {"type": "string"},
    "email_address": {"type": "string"},
    "order_number": {"type": "string"},
    "product_name": {"type": "string"},
    "delivery_address": {"type": "string"},
    "requested_action": {"enum": ["refund", "replacement"]}
  },
  "required": [
    "customer_name", "email_address", "order_number",
    "product_name", "delivery_address", "requested_action"
  ]
}`,
  regex: "The order number is [A-Z]{2}-[0-9]{4}-[0-9]{5}\\.",
  choice: "Refund\nReplacement\nRepair",
  grammar: `start: "Customer: " NAME " " NAME "\\nWants: " ACTION
NAME: /[A-Z][a-z]{1,20}/
ACTION: "a refund" | "a replacement"`,
  tools: `[{
  "type": "function",
  "name": "create_calendar_event",
  "description": "Add an event to the calendar.",
  "parameters": {
    "type": "object",
    "properties": {
      "title": {"type": "string"},
      "location": {"type": "string"},
      "date": {"type": "string", "format": "date"},
      "duration_minutes": {"type": "integer"},
      "guest_email": {"type": "string"}
    },
    "required": ["title", "location", "date", "duration_minutes", "guest_email"]
  }
}]`,
};

export const PRESETS = [
  {
    name: "Extraction",
    kind: "json",
    prompt:
      "Extract the details of this message as JSON.\n\n" +
      "Hello, this is Maria Lindqvist (maria.lindqvist@example.com). " +
      "My Aurora Stainless Steel Espresso Machine, order SE-2041-77356, arrived with a cracked water tank. " +
      "Please send a replacement to 48 Harbour View Road, Portsmouth.",
  },
  {
    name: "Tool call",
    kind: "tools",
    prompt:
      'Put "Quarterly budget review with the design team" in my calendar for 2031-03-14. ' +
      "It takes 45 minutes, in Conference Room B. Invite priya.raman@example.com.",
  },
  {
    name: "Code edit",
    kind: "none",
    prompt: `This function has no type hints.\n\n${CODE}\n\nAdd type hints to its signature. Reply with only the code.`,
    prediction: CODE,
  },
  {
    name: "Free chat",
    kind: "none",
    prompt: "Why is the sky blue by day and red at sunset? Answer in one short paragraph.",
    temperature: 0.3,
  },
];
