// oidc-provider as an authorization server for one resource: node issuer.js PORT
import Provider from "oidc-provider";

const port = Number(process.argv[2]);
const provider = new Provider(`http://127.0.0.1:${port}`, {
  scopes: ["openid", "offline_access", "mcp"],
  features: {
    registration: { enabled: true },
    resourceIndicators: {
      enabled: true,
      getResourceServerInfo: (context, audience) => ({ scope: "mcp", audience, accessTokenFormat: "jwt" }),
    },
  },
});
provider.listen(port, "127.0.0.1");
