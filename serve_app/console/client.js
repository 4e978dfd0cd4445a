// Whose console this is. What is stored has an owner: the name of the client that wrote it, ""
// for a key with no name, and none in a fleet without keys.

let client; // as /plan gives it, null without keys, and undefined until the fleet lets us in

/** Returns whether it is another than before. */
export function setClient(next) {
  const isOther = JSON.stringify(next) !== JSON.stringify(client);
  client = next;
  return isOther;
}

export const owner = () => client?.name;

/** An admin inherits from nameless keys, so naming one's own key hides nothing. */
export function maySee(owner) {
  if (client === null || owner == null) return true;
  return owner === client?.name || (owner === "" && Boolean(client?.admin));
}

/** The name in storage of a value that each client has for itself. */
export const ownName = (name) => (client ? `${name} of ${JSON.stringify(client.name)}` : name);
