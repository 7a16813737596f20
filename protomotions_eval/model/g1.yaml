model: g1.xml
anchor: torso_link
imu_site: imu_in_pelvis
# The 14 bodies that BeyondMimic, mjlab and SONIC track.
tracked_bodies:
  - pelvis
  - left_hip_roll_link
  - left_knee_link
  - left_ankle_roll_link
  - right_hip_roll_link
  - right_knee_link
  - right_ankle_roll_link
  - torso_link
  - left_shoulder_roll_link
  - left_elbow_link
  - left_wrist_yaw_link
  - right_shoulder_roll_link
  - right_elbow_link
  - right_wrist_yaw_link
feet: [left_ankle_roll_link, right_ankle_roll_link]
hands: [left_wrist_yaw_link, right_wrist_yaw_link]
# With the 30 links, these make ProtoMotions' 33 bodies.
extra_bodies: [head, left_rubber_hand, right_rubber_hand]
