"""Users' callbacks and scores. The driver checks them with these modules, so none imports torch until it must."""
