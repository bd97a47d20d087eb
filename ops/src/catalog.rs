//! Finding a model by name.

use cairnflow_runtime::{Environment, external};
use cairnflow_stores::ModelManifest;
use datafusion::common::{Result, plan_err};
use datafusion::execution::SessionState;

use crate::nearest;

/// The current version of a model of any type, or an error that helps to find it.
pub async fn open_manifest(session: &SessionState, name: &str) -> Result<ModelManifest> {
    let store = Environment::of(session.config())?.store().clone();
    if let Some(manifest) = store.models().get(name).await.map_err(external)? {
        return Ok(manifest);
    }
    let models = store.models().list().await.unwrap_or_default();
    match (nearest(name, models.iter().map(|(name, _)| name.as_str())), store.location()) {
        (Some(near), _) => plan_err!("model '{name}' does not exist: did you mean '{near}'?"),
        (None, Some(location)) => plan_err!("model '{name}' does not exist in the store {location}"),
        (None, None) => plan_err!("model '{name}' does not exist"),
    }
}
