// The entry point. Each module renders the server's state; all measuring is done by the server.
import "./canvas_view.js";
import "./crosshair.js";
import "./dialogs.js";
import "./feature_list.js";
import "./photo_list.js";
import "./plan_panel.js";
import "./pointer.js";
import "./saving.js";
import "./shortcuts.js";
import "./summary.js";
import "./toolbar.js";
import "./uploads.js";
import { startSession } from "./session.js";

startSession();
