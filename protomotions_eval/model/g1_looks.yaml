# How the G1 is drawn: shapes by link, in the link's frame, in metres. None of it enters the physics.
# A right link is the mirror image of the left one, and so is the second copy of a shape that has `pair: true`.
materials:
  silver: {rgba: [0.80, 0.81, 0.83, 1], specular: 0.45, shininess: 0.25}
  black: {rgba: [0.15, 0.155, 0.17, 1], specular: 0.3, shininess: 0.2}
  visor: {rgba: [0.02, 0.025, 0.04, 1], specular: 1.0, shininess: 0.6}
  lamp: {rgba: [0.15, 0.62, 1.0, 1], specular: 0, emission: 0.9}

primitives:
  pelvis:
    - {material: black, type: cylinder, size: [0.047], fromto: [0, 0, 0.002, 0, 0, -0.06]}
    - {material: black, type: cylinder, size: [0.043], fromto: [0, -0.064, -0.1027, 0, 0.064, -0.1027]}
    - {material: silver, type: ellipsoid, size: [0.061, 0.072, 0.036], pos: [0.002, 0, -0.055]}
    - {material: silver, type: ellipsoid, size: [0.064, 0.048, 0.062], pos: [0.002, 0, -0.091]}
  left_hip_pitch_link:
    - {material: black, type: capsule, size: [0.042], fromto: [0, 0.025, -0.002, 0, 0.054, -0.03]}
  left_hip_roll_link:
    - {material: black, type: cylinder, size: [0.038], fromto: [-0.04, 0, 0, 0.01, 0, 0]}
    - {material: silver, type: capsule, size: [0.049], fromto: [0.031, 0, -0.002, 0.025, 0, -0.112]}
    - {material: black, type: cylinder, size: [0.0495], fromto: [0.025, 0, -0.12, 0.025, 0, -0.128]}
  left_hip_yaw_link:
    - {material: silver, type: cylinder, size: [0.049], fromto: [0, 0, -0.004, 0, 0, -0.03]}
    - {material: silver, type: ellipsoid, size: [0.049, 0.049, 0.07], pos: [0, 0, -0.03]}
    - {material: silver, type: capsule, size: [0.045], fromto: [0, 0, -0.04, -0.055, -0.002, -0.155]}
    - {material: silver, type: cylinder, size: [0.048], fromto: [-0.078, -0.04, -0.177, -0.078, 0.036, -0.177]}
  left_knee_link:
    - {material: black, type: cylinder, size: [0.034], fromto: [0, -0.047, 0, 0, 0.041, 0]}
    - {material: silver, type: capsule, size: [0.035], fromto: [0.024, 0, -0.005, 0.018, 0, -0.14]}
    - {material: silver, type: ellipsoid, size: [0.047, 0.038, 0.135], pos: [0.008, 0, -0.115]}
    - {material: silver, type: capsule, size: [0.023], fromto: [0.024, 0, -0.16, 0.008, 0, -0.28]}
    - {material: black, type: capsule, size: [0.006], fromto: [-0.026, 0.013, -0.17, -0.024, 0.013, -0.3], pair: true}
  left_ankle_pitch_link:
    - {material: black, type: cylinder, size: [0.019], fromto: [0, -0.026, 0, 0, 0.026, 0]}
  left_ankle_roll_link:
    - {material: black, type: box, size: [0.067, 0.037, 0.007], pos: [0.038, 0, -0.028]}
    - {material: black, type: cylinder, size: [0.037], fromto: [0.105, 0, -0.035, 0.105, 0, -0.021]}
    - {material: black, type: cylinder, size: [0.037], fromto: [-0.029, 0, -0.035, -0.029, 0, -0.021]}
    - {material: black, type: ellipsoid, size: [0.098, 0.036, 0.017], pos: [0.04, 0, -0.018]}
    - {material: black, type: ellipsoid, size: [0.064, 0.033, 0.028], pos: [0.005, 0, -0.007]}
  waist_yaw_link:
    - {material: black, type: cylinder, size: [0.04], fromto: [0, 0, 0, 0, 0, 0.055]}
  torso_link:
    # A slab with round edges, which widens towards the shoulders.
    - {material: silver, type: capsule, size: [0.066], fromto: [0.006, 0.028, 0.055, 0.006, 0.04, 0.238], pair: true}
    - {material: silver, type: capsule, size: [0.066], fromto: [0.006, -0.04, 0.238, 0.006, 0.04, 0.238]}
    - {material: silver, type: capsule, size: [0.066], fromto: [0.006, -0.028, 0.055, 0.006, 0.028, 0.055]}
    - {material: silver, type: box, size: [0.066, 0.034, 0.09], pos: [0.006, 0, 0.148]}
    - {material: black, type: box, size: [0.002, 0.034, 0.005], pos: [0.072, 0, 0.225]}
    - {material: black, type: box, size: [0.006, 0.036, 0.06], pos: [-0.06, 0, 0.17]}
    # The collar, the neck, and the head with its lit visor.
    - {material: black, type: ellipsoid, size: [0.054, 0.076, 0.024], pos: [0, 0, 0.298]}
    - {material: black, type: capsule, size: [0.03], fromto: [-0.008, 0, 0.3, 0, 0, 0.38]}
    - {material: black, type: ellipsoid, size: [0.069, 0.057, 0.056], pos: [0.006, 0, 0.433]}
    - {material: black, type: ellipsoid, size: [0.054, 0.05, 0.066], pos: [0.012, 0, 0.407]}
    - {material: lamp, type: ellipsoid, size: [0.042, 0.047, 0.057], pos: [0.034, 0, 0.412]}
    - {material: visor, type: ellipsoid, size: [0.042, 0.045, 0.055], pos: [0.038, 0, 0.412]}
  left_shoulder_pitch_link:
    - {material: black, type: cylinder, size: [0.034], fromto: [0, -0.015, 0, 0, 0.02, 0]}
  left_shoulder_roll_link:
    - {material: silver, type: sphere, size: [0.042], pos: [0, 0.002, 0]}
    - {material: black, type: cylinder, size: [0.021], fromto: [-0.041, 0, 0, 0.041, 0, 0]}
    - {material: silver, type: cylinder, size: [0.034], fromto: [0, 0.004, -0.01, 0, 0.006, -0.094]}
  left_shoulder_yaw_link:
    - {material: black, type: cylinder, size: [0.031], fromto: [0, 0, 0.012, 0, 0, -0.004]}
    - {material: silver, type: capsule, size: [0.032], fromto: [0.002, 0, -0.02, 0.014, 0, -0.075]}
  left_elbow_link:
    - {material: black, type: cylinder, size: [0.026], fromto: [0, -0.037, 0, 0, 0.037, 0]}
    - {material: silver, type: capsule, size: [0.031], fromto: [0.015, 0.002, -0.006, 0.085, 0.002, -0.01]}
  left_wrist_roll_link:
    - {material: black, type: cylinder, size: [0.028], fromto: [-0.004, 0, 0, 0.014, 0, 0]}
  left_wrist_pitch_link:
    - {material: silver, type: capsule, size: [0.028], fromto: [-0.005, 0, 0, 0.046, 0, 0]}
    - {material: black, type: cylinder, size: [0.016], fromto: [0, -0.03, 0, 0, 0.03, 0]}
  left_wrist_yaw_link:
    - {material: black, type: cylinder, size: [0.023], fromto: [0.015, 0.002, 0, 0.05, 0.002, 0]}
    # The palm, four fingers and the thumb.
    - {material: black, type: ellipsoid, size: [0.046, 0.019, 0.038], pos: [0.085, 0.002, 0]}
    - {material: black, type: capsule, size: [0.009], fromto: [0.11, 0.002, 0.024, 0.155, -0.024, 0.028]}
    - {material: black, type: capsule, size: [0.009], fromto: [0.11, 0.004, 0.008, 0.163, -0.026, 0.009]}
    - {material: black, type: capsule, size: [0.009], fromto: [0.11, 0.004, -0.008, 0.159, -0.026, -0.01]}
    - {material: black, type: capsule, size: [0.008], fromto: [0.105, 0.002, -0.024, 0.145, -0.022, -0.029]}
    - {material: black, type: capsule, size: [0.01], fromto: [0.07, -0.004, 0.022, 0.105, -0.022, 0.052]}

# Unitree's mesh files, with their places in Unitree's description. Any other link has a silver one of its own name.
meshes:
  pelvis:
    - {material: black, meshname: pelvis}
    - {material: silver, meshname: pelvis_contour_link}
  left_hip_pitch_link:
    - {material: black, meshname: left_hip_pitch_link}
  left_ankle_roll_link:
    - {material: black, meshname: left_ankle_roll_link}
  torso_link:
    - {material: silver, meshname: torso_link}
    - {material: black, meshname: logo_link, pos: [0.0039635, 0, -0.044]}
    - {material: black, meshname: head_link, pos: [0.0039635, 0, -0.044]}
  left_wrist_yaw_link:
    - {material: silver, meshname: left_wrist_yaw_link}
    - {material: black, meshname: left_rubber_hand, pos: [0.0415, 0.003, 0]}
